"""In each scheduler, which is also a worker: builds the canaries, and follows every forward."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from kvcanary import Canary, CanaryLaunchCapacities
from kvcanary.serving.guard import Guard
from kvcanary.serving.patches import Hook
from kvcanary.serving.settings import Settings
from kvcanary.serving.versions import unsupported

from ._busy import busy_flag
from ._release import SGLANG
from ._requests import name_in_row

_IDLE_SWEEP_SECONDS = 1
# Settling takes milliseconds, just when a client's next request comes. An engine that does not sleep waits for a lull.
_LULL_SECONDS = 0.02
_MAY_CHANGE_WEIGHTS = re.compile("Weight|Memory|Checkpoint")


class SchedulerWatch:
    def __init__(self, scheduler: Any, instance: str, settings: Settings) -> None:
        from sglang.srt.runtime_context import get_parallel

        parallel, self._scheduler = get_parallel(), scheduler
        name = f"rank {parallel.tp_rank}" + f" of engine {parallel.dp_rank}" * (parallel.dp_size > 1)
        key = f"sglang-{instance}-{parallel.dp_rank or 0}-{parallel.attn_dp_rank}"  # of the ranks that share a queue
        self.guard = Guard(settings, SGLANG.name(), name, scheduler=key)
        self._batch: Any = None  # the last that was launched, until the engine is idle
        self._flag, self._new_weights = busy_flag(os.getpid()), False
        self._settles_at: float | None = 0.0  # None while it is busy
        with self.guard.attaching(), SGLANG.expecting_internals():
            self._attach(key)

    def _attach(self, key: str) -> None:
        from sglang.srt.runtime_context import get_device, max_speculative_num_draft_tokens

        from ._lifetimes import Lifetimes
        from ._pools import refuse_what_cannot_be_checked, survey
        from ._steps import Steps
        from ._victims import Aborts

        scheduler, guard = self._scheduler, self.guard
        self._runner = runner = scheduler.tp_worker.model_runner
        refuse_what_cannot_be_checked(scheduler, guard.settings)
        self._found = found = survey(scheduler, guard.settings)
        canaries = {pool: self._canary(pool) for pool in found.pools}
        self._full = canaries[found.full]
        self._steps = Steps(runner, found, canaries, max_speculative_num_draft_tokens() or 1)
        self._lifetimes = Lifetimes(runner, found, canaries, guard)
        self._aborts = Aborts(scheduler, key, guard.patches) if guard.settings.mode == "abort" else None
        self._lull_seconds = 0 if get_device().sleep_on_idle or scheduler.idle_sleeper else _LULL_SECONDS
        self._hook()
        scheduler.device_module.synchronize()  # from here on, all runs on the forward's stream
        covered = [f"{pool.kind}, {len(pool.kv)} tensors" for pool in found.pools]
        covered += ["the lists that the decode kernel reads"] * bool(found.lists)
        covered += ["M-RoPE's axes"] * found.checks_axes
        covered += [f"{len(found.constants)} KV scales"] * bool(found.constants)
        guard.announce(covered + ["KV's trips to the host"] * scheduler.enable_hierarchical_cache, found.not_covered)

    def _canary(self, pool: Any) -> Canary:
        found, rows = self._found, len(self._runner.req_to_token_pool.req_to_token)
        most_tokens = found.full.kv[0].num_slots
        return self.guard.canary(
            1,  # the table holds slots, even when they are handed out in pages
            num_slots=min(view.num_slots for view in pool.kv),
            capacities=CanaryLaunchCapacities(
                per_forward_verify_capacity=3 * most_tokens,
                per_forward_write_req_capacity=rows,
                per_forward_write_entry_capacity=max(most_tokens, rows),
            ),
            kv=pool.kv,
            reserved_slots=range(pool.reserved),
            padding_row=0,
            constants=found.constants if pool is found.full else (),
            **{"track_allocations": False, "poison": False} if pool is found.states else {},
        )

    def _hook(self) -> None:
        from sglang.srt.managers.scheduler_components import request_retirer

        wrap, follow, scheduler = self.guard.patches.wrap, self.guard.patches.follow, self._scheduler
        follow(scheduler, "resolve_forward_inputs", before=self._launch)
        follow(self._runner, "forward", self._after_forward, self._before_forward)
        follow(scheduler, "process_batch_result", before=self._process_result)
        follow(request_retirer, "release_kv_cache", before=self._release)
        wrap(scheduler, "_process_input_request", self._receive)
        wrap(scheduler, "on_idle", self._idle)
        wrap(self._runner.token_to_kv_pool_allocator, "clear", self._flush)
        wrap(scheduler, "release_host_resources", self._shut_down)
        for pool in filter(None, (self._found.full, self._found.window)):
            wrap(pool.cache, "move_kv_cache", partial(self._move, pool))
        if scheduler.enable_hierarchical_cache:
            self._lifetimes.follow_host(controller := scheduler.tree_cache.cache_controller)
            wrap(controller, "start_loading", self._start_loading)
            wrap(scheduler.tree_cache, "attach_storage_backend", self._attach_storage)

    # On the forward's stream, which has waited for the scheduler's

    def _launch(self, batch: Any, *args: Any) -> None:
        if self._batch is None:
            with suppress(OSError):  # a cleaner of temporary files may have taken the folder
                self._flag.touch()
        self._batch, self._settles_at = batch, None
        self._lifetimes.tell()
        if not batch.forward_mode.is_idle():
            self.guard.saw_forward()

    def _before_forward(self, forward: Any, *args: Any, **kwargs: Any) -> None:
        if forward.forward_mode.is_idle():  # with no request, it only keeps other data-parallel ranks company
            return
        guard, batch, lifetimes = self.guard, self._batch, self._lifetimes
        is_decode = forward.forward_mode.is_decode()
        if self._found.states and not is_decode:  # the forward would, but only after the states have been checked
            self._runner._maybe_execute_deferred_mamba_cow_and_clear(forward)
            lifetimes.tell()
        if self._new_weights:
            self._new_weights = False
            self._full.accept_constants()
        if guard.wants_a_fault() and (is_decode or forward.forward_mode.is_target_verify()):
            table, last = self._runner.req_to_token_pool.req_to_token, forward.seq_lens[0] - (2 if is_decode else 1)
            guard.plant(self._full, int(table[forward.req_pool_indices[0], last]))  # the prefix's last slot
        guard.begin_step(partial(name_in_row, forward.rids, batch.req_pool_indices_cpu, batch.beam_tail))
        self._steps.before(batch, forward, late=bool(lifetimes.loads))

    def _after_forward(self, output: Any, forward: Any, *args: Any, **kwargs: Any) -> None:
        if forward.forward_mode.is_idle():
            return
        if self._lifetimes.loads:
            self._lifetimes.end_loads()
        self._steps.after(forward, output.can_run_graph)
        self.guard.poll()

    def _move(self, pool: Any, original: Hook, tgt_loc: Any, src_loc: Any) -> None:
        original(tgt_loc, src_loc)
        self._steps.follow_move(pool, tgt_loc, src_loc)

    # On the scheduler's stream

    @contextmanager
    def _caught_up(self) -> Iterator[None]:
        """On the forward's stream, with the canaries told of all that the scheduler has done."""
        devices, stream = self._scheduler.device_module, self._scheduler.forward_stream
        stream.wait_stream(devices.current_stream())
        with devices.stream(stream):
            self._lifetimes.tell()
            yield

    def _process_result(self, batch: Any, result: Any) -> None:
        """By the time that a step's tokens reach the host, so has all that its checks found. Look before they leave."""
        (result.copy_done or self._scheduler.schedule_stream).synchronize()  # as SGLang is about to
        self.guard.poll()
        if self._aborts:
            self._aborts.poll()

    def _release(self, request: Any, *args: Any, **kwargs: Any) -> None:
        if not (self._aborts and request in self._aborts.failing):
            self._lifetimes.note_exit(request)

    def _start_loading(self, original: Hook) -> int:
        """Loads wait for the forward's stream and then overwrite freed slots, so those must be audited first."""
        if operations := self._scheduler.tree_cache.cache_controller.load_queue:
            self._lifetimes.note_loads(operations)
            with self._caught_up():
                pass
        return original()

    def _attach_storage(self, original: Hook, *args: Any, **kwargs: Any) -> tuple[bool, str]:
        """The call fails, or in "log" mode the checks end."""
        refusal = unsupported("HiCache with a storage backend", "run without it, or unset KVCANARY")
        if self.guard.settings.mode == "log":
            raise refusal
        return False, str(refusal)

    def _receive(self, original: Hook, message: Any) -> None:
        if self._aborts and self._aborts.receive(message):
            return
        if _MAY_CHANGE_WEIGHTS.search(type(message).__name__):
            self._new_weights = True
            self._settle()  # the pool's memory may be about to go
        original(message)

    def _idle(self, original: Hook) -> None:
        now = time.monotonic()
        if self._settles_at is None:
            self._settles_at = now + self._lull_seconds
        if now >= self._settles_at:
            self._settle()
            self._batch, self._settles_at = None, time.monotonic() + _IDLE_SWEEP_SECONDS
            self._flag.unlink(missing_ok=True)
        if self._aborts:
            self._aborts.poll()
        original()

    def _settle(self) -> None:
        with self._caught_up():
            self.guard.idle()

    def _flush(self, original: Hook) -> None:
        with self._caught_up():
            self.guard.reset()
        original()

    def _shut_down(self, original: Hook) -> None:
        with self._caught_up():
            self.guard.close()
        original()
