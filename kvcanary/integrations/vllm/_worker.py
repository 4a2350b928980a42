"""In each worker: builds the canaries once the pool has its size, and follows every forward."""

import atexit
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointBuilder
from vllm.v1.outputs import AsyncModelRunnerOutput

from kvcanary import Canary, CanaryLaunchCapacities
from kvcanary.serving.captured_checks import CapturedChecks
from kvcanary.serving.guard import Guard
from kvcanary.serving.pages import PageQueue
from kvcanary.serving.patches import Hook
from kvcanary.serving.settings import Settings
from kvcanary.serving.uploads import upload
from kvcanary.serving.versions import unsupported

from ._groups import Group, records_share, refuse_what_cannot_be_checked, survey
from ._release import VLLM, engine_key
from ._requests import Requests
from ._scheduler import local_workers
from ._steps import Steps

# Workspaces, tables and graphs.
_FIXED_BYTES = 32 << 20


class _CheckedOutput(AsyncModelRunnerOutput):
    """By the time that a step's tokens reach the host, so has all that its checks found. So look before they leave."""

    def __init__(self, output: Any, guard: Guard) -> None:
        self._output, self._guard = output, guard

    def get_output(self) -> Any:
        output = self._output.get_output()
        self._guard.patches.run(self._guard.poll)
        return output

    def get_kv_connector_output(self) -> Any:
        return self._output.get_kv_connector_output()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._output, name)


class WorkerWatch:
    def __init__(self, worker: Any, settings: Settings) -> None:
        config = worker.vllm_config
        self._worker, self._key = worker, engine_key(config)
        index = config.parallel_config.data_parallel_index
        name = f"rank {worker.rank}" + f" of engine {index}" * (
            index > 0 or config.parallel_config.data_parallel_size > 1
        )
        self.guard = guard = Guard(settings, VLLM.name(), name, scheduler=self._key)
        self._canaries: dict[Canary, list[Group]] = {}
        self._asleep = self._was_reset = False
        with guard.attaching(), VLLM.expecting_internals():
            self._runner = worker.model_runner
            refuse_what_cannot_be_checked(self._runner, settings.mode)
            if settings.canary.get("poison") and config.kv_transfer_config is not None:
                raise unsupported("a KV connector with poison", "poison could land on a transfer, so turn it off")
            guard.patches.wrap(worker, "determine_available_memory", self._set_memory_aside)
            guard.patches.wrap(worker, "compile_or_warm_up_model", self._warm_up)
            guard.patches.wrap(worker, "shutdown", self._shut_down)
            guard.patches.wrap(worker, "extend_kv_cache", self._extend)

    # Starting. Warm-up sends made-up requests, and an extensible pool gets its size and memory only after it.

    def _less_our_share(self, kv_bytes: float) -> int:
        with VLLM.expecting_internals():
            return max(
                0, int((kv_bytes - _FIXED_BYTES) / (1 + records_share(self._worker.get_kv_cache_layer_configs())))
            )

    def _set_memory_aside(self, original: Hook) -> int:
        available = original()
        return available if self._worker.cache_config.kv_cache_memory_bytes else self._less_our_share(available)

    def _warm_up(self, original: Hook) -> Any:
        result = original()
        if not self._worker.cache_config.enable_extensible_kv_cache:
            self._attach()
        elif result.num_kv_blocks and not self._worker.cache_config.kv_cache_memory_bytes:
            block_bytes = max(group.page_size_bytes for group in self._runner.kv_cache_config.kv_cache_groups)
            return result._replace(
                num_kv_blocks=self._less_our_share(result.num_kv_blocks * block_bytes) // block_bytes
            )
        return result

    def _extend(self, original: Hook, num_blocks: int) -> None:
        original(num_blocks)
        self._attach()

    def _attach(self) -> None:
        guard, runner = self.guard, self._runner
        if self._canaries:
            raise unsupported("a pool that is set up a second time", "restart the engine")
        with guard.attaching(), VLLM.expecting_internals():
            found, num_groups = survey(runner), len(runner.kv_cache_config.kv_cache_groups)
            overlays: dict[Any, list[Group]] = {}
            for group in found.groups:
                overlays.setdefault(group.memory, []).append(group)
            for groups in overlays.values():
                self._canaries[self._canary(groups[0], [] if self._canaries else found.constants)] = groups
            # A block's records go stale when other layers take it, or it is zeroed or loaded. Otherwise the next
            # write replaces them in time, and a decode step is spared the upload.
            options = guard.settings.canary
            follows = len(overlays) > 1 or len(found.groups) < num_groups or runner.kv_block_zeroer is not None
            follows |= bool(
                runner.vllm_config.kv_transfer_config or options.get("track_allocations") or options.get("poison")
            )
            self._pages = [
                PageQueue(canary, groups[0].page_size) for canary, groups in self._canaries.items() if follows
            ]
            self._steps = Steps(runner, self._canaries, found.checks_axes)
            self._requests = Requests(self._canaries, num_groups, self._steps.axes)
            self._has_states = has_states = any(group.is_state for group in found.groups)
            captures = runner.device.type == "cuda" and next(iter(self._canaries)).backend == "triton"
            self._replays = CapturedChecks(
                self._steps.before if has_states else None, self._steps.after, runner.max_num_tokens, captures
            )
            self._batch: Any = None
            self._copies: Any = None
            self._audited: set[str] = set()
            self._hook()
            covered = [f"layer group {each.index}: {each.kind}, {len(each.kv)} tensors" for each in found.groups]
            covered += ["M-RoPE's axes"] * found.checks_axes
            guard.announce(covered + [f"{len(found.constants)} KV scales"] * bool(found.constants), found.not_covered)

    def _canary(self, group: Group, constants: list[torch.Tensor]) -> Canary:
        runner = self._runner
        return self.guard.canary(
            group.page_size,
            num_slots=runner.kv_cache_config.num_blocks * group.page_size,
            capacities=CanaryLaunchCapacities(
                per_forward_verify_capacity=3 * runner.kv_cache_config.num_blocks * group.block_size,
                per_forward_write_req_capacity=runner.max_num_reqs,
                per_forward_write_entry_capacity=runner.max_num_tokens,
            ),
            kv=group.kv,
            reserved_slots=range(group.page_size),  # the null block
            constants=constants,
        )

    def _hook(self) -> None:
        wrap, worker, runner = self.guard.patches.wrap, self._worker, self._runner
        self.guard.patches.follow(runner, "execute_model", self._executed, self._before_executing)
        self.guard.patches.follow(runner.model_state, "preprocess_state", self._before_forward)
        if self._has_states:
            wrap(MambaPrefillCheckpointBuilder, "build", self._plan_checkpoints)
        if self.guard.settings.mode != "log":
            wrap(worker, "sample_tokens", self._sample)
            wrap(runner, "pool", self._sample)
        for name in ("sleep", "discard"):
            wrap(worker, name, self._sleep)
        wrap(worker, "wake_up", self._wake_up)
        if (pool := runner.extensible_kv_cache) is not None:  # an update of the weights may borrow its memory
            wrap(pool, "release_physical", self._sleep)
            wrap(pool, "recommit", self._recommit)
        wrap(runner, "on_target_weights_replaced", self._new_weights)
        local_workers[self._key] = self
        atexit.register(self._close)

    # Serving

    def _before_executing(self, output: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("dummy_run") or self._asleep:
            return
        guard = self.guard
        if (notes := getattr(output, "kvcanary", None)) is None:
            raise unsupported(
                "a scheduler that is not vLLM's own, or that kvcanary could not hook", "use the default one"
            )
        if output.finished_req_ids or output.preempted_req_ids:
            self._let_go(output.finished_req_ids.union(output.preempted_req_ids or ()))
        for data in output.scheduled_new_reqs:
            self._requests.admit(data, notes)
            self._audited.discard(data.req_id)
        if notes.arrived:
            with guard.lock:
                self._requests.adopt(notes.arrived)
        if self._pages and notes.pages:  # a reset has already freed what was freed before it
            self._follow_pages(notes.pages[notes.emptied_at if self._was_reset else 0 :])
        self._was_reset = False
        if notes.starts_a_load:  # no stream orders it after an audit of what its blocks held
            with guard.lock:
                next(iter(self._canaries)).wait()
        self._copies, self._batch = output.kv_cache_block_copies, None

    def _executed(self, _: Any, output: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("dummy_run") or self._asleep:
            return
        guard = self.guard
        with guard.lock:
            if self._copies:
                self._follow_copies()
            if self._batch is not None:
                (tokens, unusual), self._batch = self._batch, None
                if unusual:
                    self._requests.adopt(output.kvcanary.arriving)
                    self._steps.after(tokens, *unusual)
                else:
                    self._replays.after(tokens)
            elif not self._runner.req_states.num_reqs:
                guard.idle()
            if output.total_num_scheduled_tokens:
                guard.saw_forward()
            guard.poll()

    def _before_forward(self, _: None, batch: Any, *args: Any, **kwargs: Any) -> None:
        requests, steps, guard = self._requests, self._steps, self.guard
        with guard.lock:
            if self._copies:
                self._follow_copies()
            if guard.wants_a_fault() and not batch.has_prefill:
                self._plant()
            guard.begin_step(batch.req_ids.__getitem__)
            steps.seat(batch)
            digests = requests.take_digests(batch) if requests.admitted else ()
            has_stand_ins = requests.stand_ins and batch.has_prefill
            ids = requests.own_ids(batch, steps.read_expected(batch.num_tokens)) if has_stand_ins else None
            has_bends = steps.axes and steps.axes.take_in(batch)
            is_unusual = digests or ids is not None or has_bends or (self._has_states and batch.has_prefill)
            self._batch = (batch.num_tokens, (ids, digests) if is_unusual else None)
            if is_unusual:
                steps.before(batch.num_tokens, ids, digests)
            elif self._has_states:
                self._replays.before(batch.num_tokens)

    def _plan_checkpoints(self, original: Hook, builder: Any, *args: Any, **kwargs: Any) -> Any:
        planned = original(builder, *args, **kwargs)
        if planned is not None and self._batch is not None:
            block_size = builder.kv_cache_spec.block_size
            self._steps.checkpoint(block_size, planned.request_rows, planned.checkpoint_offsets, planned.block_cols)
        return planned

    def _sample(self, original: Hook, *args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        return _CheckedOutput(output, self.guard) if isinstance(output, AsyncModelRunnerOutput) else output

    def _let_go(self, names: Iterable[str]) -> None:
        """Finished or preempted. The scheduler has freed their blocks, but nothing has written to them yet."""
        self._audit(name for name in names if name not in self._audited)
        for name in names:
            self._requests.forget(name)
            self._audited.discard(name)

    def _audit(self, names: Iterable[str]) -> None:
        tables, rows = self._runner.block_tables, self._runner.req_states.req_id_to_index
        if not self.guard.settings.exit_audit or not (ended := {name: rows[name] for name in names if name in rows}):
            return
        pages: dict[Canary, dict[Any, list[torch.Tensor]]] = {}
        for canary, groups in self._canaries.items():
            pages[canary] = {name: [] for name in ended}
            for index in (group.index for group in groups):
                counts = [int(tables.num_blocks.np[index, row]) for row in ended.values()]
                table = tables.block_tables[index].gpu
                # One copy for all: the rows are about to be given to other requests.
                kept = torch.cat([table[row, :count] for row, count in zip(ended.values(), counts, strict=True)])
                for name, own in zip(ended, kept.split(counts), strict=True):
                    pages[canary][name].append(own)
        self.guard.audit_exits(pages)

    def _follow_pages(self, events: list[tuple[bool, list[int]]]) -> None:
        with self.guard.lock:
            for queue in self._pages:
                for allocated, pages in events:
                    queue.allocate(pages) if allocated else queue.free(pages)
                queue.flush()

    def _follow_copies(self) -> None:
        copies, self._copies = self._copies, None
        sources, targets = upload([[each[0] for each in copies], [each[1] for each in copies]], self._runner.device)
        for canary, groups in self._canaries.items():
            canary.copy(sources, targets, page_size=groups[0].page_size)

    def _plant(self) -> None:
        for canary, (group, *_) in self._canaries.items():
            if not group.is_state:
                position = int(self._runner.input_buffers.positions[0]) - 1
                block = int(self._runner.block_tables.input_block_tables[group.index][0, position // group.block_size])
                return self.guard.plant(canary, block * group.block_size + position % group.block_size)

    def idle(self, is_paused: bool = False) -> None:
        """Unless it is paused, every request has finished, though the next step, if any, has yet to say so."""
        if not self._asleep:
            if not is_paused:
                self.guard.patches.run(self._audit_the_rest)
            self.guard.patches.run(self.guard.idle)

    def _audit_the_rest(self) -> None:
        self._audit(names := self._runner.req_states.req_id_to_index.keys() - self._audited)
        self._audited |= names

    # Stopping

    def _sleep(self, original: Hook, *args: Any, **kwargs: Any) -> None:
        tags = kwargs.get("tags", args[0] if args else None)
        if not isinstance(tags, tuple | list) or "kv_cache" in tags:
            self.idle()
            self._asleep = True
        original(*args, **kwargs)

    def _wake_up(self, original: Hook, tags: list[str] | None = None) -> None:
        original(tags)
        if tags is None or "kv_cache" in tags:
            self._begin_afresh()

    def _recommit(self, original: Hook) -> None:
        original()
        self._begin_afresh()

    def _begin_afresh(self) -> None:
        if self._asleep:
            self._asleep, self._was_reset = False, True
            self.guard.reset()

    def _new_weights(self, original: Hook) -> None:
        original()
        for canary in self._canaries:
            canary.accept_constants()

    def _shut_down(self, original: Hook) -> None:
        self._close()
        original()

    def _close(self) -> None:
        atexit.unregister(self._close)
        local_workers.pop(self._key, None)
        if self._canaries and not self._asleep:
            with suppress(Exception):  # the engine may be going down with its device; the guard has said so
                self.guard.patches.run(self._audit_the_rest)
        self.guard.close()
        self._canaries.clear()
