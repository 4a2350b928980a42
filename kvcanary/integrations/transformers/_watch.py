"""The canaries of one engine, and the hooks that tell them what it does."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch

from kvcanary import Canary, CanaryLaunchCapacities, CanaryViolation, Report, Violation
from kvcanary.report import merged
from kvcanary.serving.pages import PageQueue, poison_pool
from kvcanary.serving.patches import Hook, ReportingPatches
from kvcanary.serving.uploads import slots_of
from kvcanary.serving.versions import unsupported
from kvcanary.violation_log import logger

from ._batches import BatchBuilder
from ._caches import TRANSFORMERS, layout_of

# A GPU reports a violation a step or two late; the requests of this many steps can still be named.
_REMEMBERED_STEPS = 16


class Watch:
    """Holds the engine's pool, so it must be dropped when the engine is: the next one needs the memory."""

    def __init__(self, processor: Any, options: dict[str, Any], patches: ReportingPatches) -> None:
        self._lock, self._patches = threading.RLock(), patches
        self._saved: dict[int, list[torch.Tensor]] = {}  # by the id of an offloaded request's state, for each group
        self._recent: deque[list[Any]] = deque(maxlen=_REMEMBERED_STEPS)
        self._steps = 0
        self._found: list[Violation] = []  # and not yet handed over
        self._warming_up = False
        self._poisons = options["poison"]
        try:
            with TRANSFORMERS.expecting_internals():
                self._connect(processor, options)
        except Exception:
            self._patches.undo()
            raise

    def _connect(self, processor: Any, options: dict[str, Any]) -> None:
        self._layout = layout = layout_of(processor.cache)
        self._device = layout.pools[0].kv[0].tensor.device
        if self._device.type not in ("cpu", "cuda"):
            raise unsupported(f"a model on {self._device.type}", "use a CPU or a CUDA or ROCm GPU")
        if processor.distributed_helper.tp_size > 1:
            raise unsupported("tensor parallelism", "run the model on one device")
        if layout.holds_kv():
            raise unsupported(
                "an engine that holds KV from before attach()",
                "start its manager inside the block (model.destroy_cached_continuous_batching_manager() drops one)",
            )
        self._io = processor.inputs_and_outputs
        self._stream = self._io.compute_stream
        self._scheduled()  # refuse now if the requests are not where they are expected
        self._has_ring = any(group.window for group in layout.groups)
        with self._exclusive():
            self._builder = BatchBuilder(layout, self._device)
            self._canaries = [
                self._canary(
                    pool.page_size,
                    num_slots=pool.num_slots,
                    capacities=CanaryLaunchCapacities.from_args(
                        req_to_token_pool_size=processor.cb_config.max_requests_per_batch,
                        max_seq_len_per_req=pool.num_slots,
                        pool_slot_count=pool.num_slots,
                        max_prefill_tokens=processor.max_batch_tokens,
                        chunked_prefill_size=processor.max_batch_tokens,
                    ),
                    kv=pool.kv,
                    reserved_slots=slots_of(pool.dummy_pages, pool.page_size),
                    # The pool is not initialised, and the engine's kernels load only what was written or zeroed.
                    **{"check_unowned": False} | options,
                )
                for pool in layout.pools
            ]
            self._pages = [
                PageQueue(*each) for each in zip(self._canaries, (pool.page_size for pool in layout.pools), strict=True)
            ]
        self._patches.wrap(processor.model_runner, "compute_batch", self._compute)
        self._patches.wrap(processor.model_runner, "warmup", self._warm_up)
        self._patches.wrap(processor.offloading_manager, "restore_scheduled_requests", self._restore)
        layout.subscribe(self._patches, processor.offloading_manager, self)

    def _canary(self, page_size: int, **arguments: Any) -> Canary:
        keeps = self._found.append if arguments["mode"] == "raise" else None
        canary = Canary(on_violation=keeps, request_id_of=self._request_id, **arguments)
        if self._poisons:
            poison_pool(canary)
        return canary

    # The engine's thread

    def scheduled(self, anything: bool) -> None:
        """The engine has looked for work."""

    def freed(self, pool: int, pages: Iterable[int]) -> None:
        self._pages[pool].free(pages)

    def allocated(self, pool: int, pages: Iterable[int]) -> None:
        self._pages[pool].allocate(pages)

    def copy(self, move: Callable[[], None], pool: int, sources: list[int], targets: list[int]) -> None:
        with self._exclusive():
            self._settle_lifetimes()
            move()
            self._canaries[pool].copy(*self._pages[pool].slots(sources, targets))

    def offloaded(self, state: Any, tables: list[list[int]]) -> None:
        """Lifetimes wait: the engine may free the pages before it copies them out."""
        if not state.is_cpu_offloaded:  # there was no room, so it will start again
            return
        with self._exclusive():
            self._saved[id(state)] = [
                self._canaries[group.pool].save(*self._pages[group.pool].slots(pages))
                for group, pages in zip(self._layout.groups, tables, strict=True)
            ]
        weakref.finalize(state, self._saved.pop, id(state), None)

    def _restore(self, original: Hook, requests: list[Any]) -> None:
        states = [request.state for request in requests if id(request.state) in self._saved] if self._saved else []
        if not states:
            return original(requests)
        with self._exclusive():
            self._settle_lifetimes()
            original(requests)
            for state in states:
                for group, saved in zip(self._layout.groups, self._saved.pop(id(state)), strict=True):
                    (slots,) = self._pages[group.pool].slots(group.tables.get(state.request_id, []))
                    self._canaries[group.pool].restore(slots[: len(saved)], saved[: len(slots)])

    def _warm_up(self, original: Hook, model: Any) -> None:
        """Warm-up requests are made up, and read slots that nobody wrote."""
        self._warming_up = True
        try:
            original(model)
        finally:
            self._warming_up = False

    def _compute(self, original: Hook, model: Any, inputs: dict[str, Any]) -> None:
        with self._lock:
            if self._warming_up or not inputs["input_ids"].numel():
                self._settle_lifetimes()
                original(model, inputs)
            elif self._has_ring:
                if self._stream is not None:  # the engine fills its inputs on another stream
                    self._stream.wait_stream(torch.cuda.current_stream(self._device))
                self._settle_lifetimes()
                with self._exclusive(), self._step(inputs):
                    original(model, inputs)
            else:
                # The forward is launched first, so that the host's work hides under it. Only poison for a page
                # that this forward may write cannot wait.
                if self._poisons and any(pages.reuses_a_page() for pages in self._pages):
                    self._settle_lifetimes()
                original(model, inputs)
                self._settle_lifetimes()
                with self._exclusive(), self._step(inputs):
                    pass

    @contextmanager
    def _step(self, inputs: dict[str, Any]) -> Iterator[None]:
        with TRANSFORMERS.expecting_internals():
            requests = self._scheduled()
            batches = list(zip(self._layout.groups, self._builder.build(requests, inputs), strict=True))
        self._recent.append(requests)
        self._steps += 1
        with ExitStack() as stack:
            for pool, canary in enumerate(self._canaries):
                stack.enter_context(canary.step(*(batch for group, batch in batches if group.pool == pool)))
            yield

    def _scheduled(self) -> list[Any]:
        io = self._io
        return (io.io_pairs[io.current_pair].host_io if hasattr(io, "io_pairs") else io).requests_in_batch

    def _settle_lifetimes(self) -> None:
        for pages in filter(None, self._pages):
            with self._exclusive():
                pages.flush()

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """In order with the engine's work, and never in the middle of a graph that another thread is capturing."""
        with self._lock, nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            yield

    # Any thread

    def report(self) -> Report:
        with self._exclusive():
            return merged([canary.report() for canary in self._canaries], same_steps=True)

    def sweep(self) -> None:
        with self._exclusive():
            for canary in self._canaries if self._patches.active else ():
                canary.sweep()

    def undelivered(self) -> list[Violation]:
        """The violations since the last call."""
        for canary in self._canaries:
            with self._exclusive(), suppress(CanaryViolation):
                canary.wait()
        fresh, self._found[:] = self._found[:], []
        return fresh

    def _request_id(self, violation: Violation) -> str | None:
        age = self._steps - violation.step
        if violation.row is None or not 0 < age <= len(self._recent):
            return None
        requests = self._recent[-age]
        return requests[violation.row].state.request_id if 0 <= violation.row < len(requests) else None

    def find_leaks(self) -> None:
        """For an engine that has finished all its requests and will not run again."""
        with self._exclusive():
            if not self._patches.active:  # it has stopped following the engine
                return
            for pool, pages in enumerate(self._pages):
                pages.free(self._layout.cached_pages(pool))
            self._settle_lifetimes()
            for canary in self._canaries:
                try:
                    canary.assert_empty()
                except CanaryViolation as error:  # they are kept for `undelivered`
                    if canary.mode == "log":
                        logger.error("%s", error)

    def disconnect(self) -> None:
        with self._lock:
            self._patches.undo()
