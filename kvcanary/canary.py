"""The canary: validates each call, hands it to a backend, and delivers what that finds."""

import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from operator import attrgetter
from types import TracebackType
from typing import Any, Literal, Self

import torch

from . import checks, configure, validation, violation_log
from ._call_order import CallOrder, overwrites_its_past
from .backend import Backend, Counters, Job, Mark, Uncompiled, observer
from .batch import Batch, StateBatch
from .capacities import CanaryLaunchCapacities
from .digest import Salt, records_of
from .kv_view import KVView
from .plans import MAX_TOKENS, checked_padding_row
from .records import MAX_SLOTS, RECORD_WORDS, State, blank_head
from .reference import ReferenceBackend
from .report import Report, merged, require_clean
from .violations import CanaryViolation, Reason, Violation, summarise

RequestIds = Mapping[int, Hashable] | Sequence[Hashable]

_INSIDE_COMPILE = (
    "kv-canary: step is inside torch.compile, which then runs the function that holds the block eagerly; "
    "put the block around the compiled call"
)
_ONLY_WROTE = "no prefix was verified: write was called without verify"
_SAMPLED = (
    "recurrent states are sampled: of a layer of over 16 KiB, only a sample is checked for changed bytes, and only a "
    "sweep searches all of it for NaN"
)
# What a reset keeps of the violations before it.
_KEPT_BY_RESET = 64


class Canary:
    __doc__ = f"""Keeps a record beside each slot of one KV pool, and checks that each request reads what it wrote.

    Calls run on the current stream and must be ordered with the engine's own work and with each other. With the
    Triton backend only `wait`, `report`, `reset`, `close` and the two assertions wait for the device.

    Args:
        num_slots: The pool's size. A slot holds one token's KV, in every layer.
        capacities: The most work that one batch may bring.
        kv: Every layer's K and V, as `[slots, ...]` tensors or `KVView`s. With none, only the bookkeeping is checked.
        opaque_kv: Layers in which a token's bytes may lie anywhere in its page, as `[pages, ...]` tensors.
        opaque_page_size: How many slots such a page has.
        reserved_slots: The engine's dummy slots, which padding may write to and no request may read.
        padding_row: The `req_pool_indices` value of a padding request. Negative rows always are padding.
        mode: "raise" raises `CanaryViolation`, "log" tells the `kvcanary` logger, and "none" checks nothing.
        device: Where the records lie. By default with `kv`, else on the current GPU, else on the CPU.
        on_violation: Called with each `Violation` as it reaches the host, before it is raised or logged.
        request_id_of: Gives the `request_id` of a `Violation`, from its step and row, or None.
        constants: Tensors that must never change, such as fp8 scales. The audit and `sweep` check them.
    {checks.ARGUMENTS}"""

    @checks.as_keywords
    def __init__(
        self,
        *,
        num_slots: int,
        capacities: CanaryLaunchCapacities,
        kv: Iterable[torch.Tensor | KVView] = (),
        opaque_kv: Iterable[torch.Tensor] = (),
        opaque_page_size: int | None = None,
        reserved_slots: Iterable[int] = (),
        padding_row: int | None = None,
        mode: Literal["raise", "log", "none"] = "raise",
        device: torch.device | str | int | None = None,
        on_violation: Callable[[Violation], object] | None = None,
        request_id_of: Callable[[Violation], Hashable] | None = None,
        constants: Iterable[torch.Tensor] = (),
        **options: Any,
    ) -> None:
        self._num_slots = validation.positive("num_slots", num_slots, maximum=MAX_SLOTS)
        validation.instance("capacities", capacities, CanaryLaunchCapacities)
        self._capacities = capacities
        self._kv = configure.checked_views(kv, self._num_slots)
        self._shares = configure.checked_shares(opaque_kv, opaque_page_size, self._num_slots)
        self._reserved = configure.checked_reserved(reserved_slots, self._num_slots)
        padding_row = checked_padding_row(padding_row)
        validation.choice("mode", mode, ("raise", "log", "none"))
        self._mode = mode
        chosen = checks.Checks(**options)
        if chosen.poison and self._shares:
            raise validation.error("poison cannot be used with opaque_kv, since a slot's own bytes are unknown there")
        if chosen.poison:
            configure.check_poisonable(self._kv)
        constant_views = configure.checked_constants(constants)
        self._device = configure.checked_device(device, self._kv + self._shares, constant_views)
        make_backend = configure.choose_backend(chosen.backend, self._device)
        self._on_reference = make_backend is ReferenceBackend
        self._on_violation = validation.optional_callable("on_violation", on_violation)
        self._request_id_of = validation.optional_callable("request_id_of", request_id_of)

        self._on_gpu = self._device.type == "cuda"
        self._poisons_first_use = chosen.poison and chosen.track_allocations and bool(self._kv)
        self._watches_states = chosen.check_state_writes and bool(self._kv)
        self._has_seen_states = False
        self._closed = False
        self._was_captured = False
        self._reported_steps = 0
        self._before_reset: Report | None = None
        self._backend: Backend | None = None
        if mode == "none":
            return
        # An engine may build the canary in inference mode and call it outside.
        with torch.inference_mode(False):
            self._pool = configure.new_state(
                chosen,
                num_slots=self._num_slots,
                device=self._device,
                capacities=capacities,
                kv=self._kv,
                shares=self._shares,
                constants=constant_views,
                reserved=self._reserved,
                padding_row=padding_row,
            )
            self._backend = make_backend(self._pool)
            self._backend.reset(Counters())
            self._backend.remember_constants()
            if watch := observer.get():
                self._backend = watch(self._backend, self._pool)
        self._start(self._backend)

    # The kernels were set up from these, so they cannot be assigned.
    num_slots = property(attrgetter("_num_slots"), doc="The pool's size.")
    capacities = property(attrgetter("_capacities"), doc="The most work that one batch may bring.")
    kv = property(attrgetter("_kv"), doc="A `KVView` of each tensor of `kv`.")
    device = property(attrgetter("_device"), doc="Where the records lie.")

    @property
    def slot_bytes(self) -> int:
        """How many bytes are read to check one slot, with its share of the opaque layers."""
        return sum(view.row_bytes for view in self._kv + self._shares)

    @property
    def backend(self) -> str:
        """The backend that was chosen: "triton" or "reference"."""
        return "reference" if self._on_reference else "triton"

    @property
    def mode(self) -> Literal["raise", "log", "none"]:
        """What a violation leads to. It may be changed between "raise" and "log"."""
        return self._mode

    @mode.setter
    def mode(self, mode: Literal["raise", "log", "none"]) -> None:
        validation.choice("mode", mode, ("none",) if self._backend is None else ("raise", "log"))
        self._mode = mode

    # Checking a forward

    def step(
        self, *batches: Batch | StateBatch, early: bool = False, request_ids: RequestIds | None = None
    ) -> AbstractContextManager[None]:
        """Wrap one forward.

        New records are written and prefixes verified when the block ends, since a request may read what another
        writes in the same step. A ring or a state is verified first, since the forward overwrites it. Then this polls,
        unless a CUDA graph is being captured.

        Args:
            batches: They describe the forward, one for each layer group.
            early: Do all that as the block begins, and read only `out_cache_loc` and the new KV when it ends. That is
                for an engine that rewrites its table while the forward is still running.
            request_ids: The engine's name for the request in each row, as a mapping from rows or a sequence that they
                index. This step's violations get it as their `request_id`.
        """
        if not batches:
            raise validation.error("step needs at least one batch")
        if torch.compiler.is_compiling():
            warnings.warn(_INSIDE_COMPILE, stacklevel=2)
        for batch in batches:
            self._check_batch(batch)
        ids_by_row = None if request_ids is None else self._ids_by_row(request_ids)
        return _OpenStep(self, batches, early is not False and validation.flag("early", early), ids_by_row)

    def write(self, batch: Batch | StateBatch) -> None:
        """Record and check the batch's new tokens, whose KV is in place. With no forward, this adopts foreign KV."""
        self._check_batch(batch)
        if backend := self._active():
            self._call_order.before_write(batch)
            self._retake_shares(backend, batch)
            self._run(backend, [Job(batch, write=True, verify=False)], advance=False)
            if (watched := self._call_order.watched_for(batch)) is not None:
                backend.check_watched(watched)

    def verify(self, batch: Batch | StateBatch) -> None:
        """Check the batch's prefixes, and count a step."""
        self._check_batch(batch)
        if backend := self._active():
            self._call_order.before_verify(batch)
            self._retake_shares(backend, batch)  # the forward may have run already
            self._run(backend, [Job(batch, write=False, verify=True)], advance=True)
            self._call_order.after_verify(batch)
            if self._watches_states and isinstance(batch, StateBatch):
                self._call_order.keep_watched(batch, backend.watch_states(batch))

    def poll(self) -> None:
        """Raise or log each violation that has reached the host since the last call. Never waits for the device."""
        if self._backend is not None:
            self._deliver(self._take(self._backend))

    def wait(self) -> None:
        """Wait for the device, and then `poll`."""
        if self._backend is not None:
            self._deliver(self._settle(self._backend)[1])

    # Slots' lifetimes. A negative or reserved slot is padding in each of these.

    def allocate(self, slots: torch.Tensor, *, page_size: int = 1) -> None:
        """The allocator handed `slots` out: what they held is gone. With `page_size`, they are pages of that size."""
        slots = self._slots("slots", slots, page_size)
        if backend := self._active():
            backend.mark(slots, Mark.ALLOCATE)

    def free(self, slots: torch.Tensor, *, page_size: int = 1) -> None:
        """`slots`, or pages of `page_size`, are back with the allocator. Those in a prefix cache are not free."""
        slots = self._slots("slots", slots, page_size)
        if backend := self._active():
            backend.mark(slots, Mark.FREE)

    def copy(self, src: torch.Tensor, dst: torch.Tensor, *, page_size: int = 1) -> None:
        """The engine has copied the slots, or pages of `page_size`, `src` to `dst`: follow it, and check the bytes."""
        sources, targets = self._slots("src", src, page_size), self._slots("dst", dst, page_size)
        validation.length("dst", dst, len(src))
        if backend := self._active():
            self._restore(backend, targets, self._save(backend, sources, page_size), True, page_size)

    def save(self, slots: torch.Tensor, *, page_size: int = 1) -> torch.Tensor:
        """The records of `slots`, or pages of `page_size`, as an int64 `[n, 4]` tensor that any canary can restore."""
        slots = self._slots("slots", slots, page_size)
        if backend := self._active():
            return self._save(backend, slots, page_size)
        return torch.zeros((len(slots), RECORD_WORDS), dtype=torch.int64, device=self._device)

    def restore(
        self, slots: torch.Tensor, saved: torch.Tensor, *, check_bytes: bool = True, page_size: int = 1
    ) -> None:
        """The engine has loaded KV into `slots`, or pages of `page_size`: give them the `saved` records, and check it.

        With `check_bytes=False` fresh fingerprints are taken instead, for KV that was sharded differently.
        """
        slots = self._slots("slots", slots, page_size)
        validation.instance("saved", saved, torch.Tensor)
        if saved.ndim != 2 or saved.shape[1] != RECORD_WORDS:
            raise validation.error(f"saved must be 2-D with {RECORD_WORDS} columns, got shape {tuple(saved.shape)}")
        validation.int64("saved", saved)
        validation.length("saved", saved, len(slots))
        validation.in_memory("saved", saved)
        validation.flag("check_bytes", check_bytes)
        if backend := self._active():
            aligned = torch.empty(saved.shape, dtype=torch.int64, device=self._device)
            self._restore(backend, slots, aligned.copy_(saved, non_blocking=self._on_gpu), check_bytes, page_size)

    def adopt(
        self, slots: torch.Tensor, tokens: Iterable[int], *, salt: Salt = None, start: int = 0, page_size: int = 1
    ) -> None:
        """Take KV that came from elsewhere on trust, however much of it there is. From now on it is checked as any is.

        For a recurrent state it is better to `write` a `StateBatch` of the last token that the state has seen.

        Args:
            slots: The request's slots, from position 0.
            tokens: Its tokens, from position 0 up to the last whose KV has come.
            salt: As for `prefix_digest`.
            start: The first position whose KV has come. Those before it keep their records.
            page_size: Makes `slots` pages of this size.
        """
        slots, saved = self._slots("slots", slots, page_size), records_of(tokens, salt)
        validation.min_length("slots", slots, len(saved))
        start = validation.non_negative("start", start, maximum=len(saved))
        self.restore(slots[start : len(saved)], saved[start:], check_bytes=False)

    def sweep(self, slots: torch.Tensor | None = None, *, page_size: int = 1) -> None:
        """Check every KV byte of those `slots`, or pages of `page_size`, that are live.

        With none given, check every live slot, idle ones too, and the constants. Only a sample of a large recurrent
        state has a fingerprint, but all of it is searched for NaN.
        """
        slots = None if slots is None else self._slots("slots", slots, page_size)
        if backend := self._active():
            backend.sweep(slots, whole_states=True)

    def accept_constants(self) -> None:
        """Take the constants' present values for the right ones, as after an update of the weights."""
        if backend := self._active():
            backend.remember_constants()

    # Results

    def report(self) -> Report:
        """Wait for the device and describe everything so far. Violations that were pending are logged, not raised."""
        if self._backend is None:
            return Report(notes=("mode is 'none', so nothing is checked",))
        counters, pending = self._settle(self._backend)
        self._violation_log.log(pending)
        notes = configure.blind_spots(self._pool)
        if self._has_seen_states and self._pool.samples_states:
            notes.append(_SAMPLED)
        if self._poisons_first_use and self._call_order.was_verify_called:
            notes.append("without step, poison does not cover a slot until it has been freed")
        totals = self._totals(counters)
        # With no step at all, the report says that nothing was checked.
        if self._steps_launched and self._call_order.only_wrote(totals):
            notes.append(_ONLY_WROTE)
        if self._closed:
            notes.append("the canary is closed")
        elif counters.steps and counters.steps == self._reported_steps:
            notes.append("no step has run since the last report")
        self._reported_steps = counters.steps
        return replace(totals, notes=tuple(notes), before_reset=self._before_reset)

    def statistics(self) -> dict[str, int]:
        """The totals of a `Report`, and `violations_found`. It never waits, so on a GPU they lag by a call."""
        return (Counters() if self._backend is None else self._backend.recent_counters())._asdict()

    def assert_clean(self) -> None:
        """Raise `CanaryViolation` if anything was found since the last reset, or if no real request was checked."""
        if self._backend is None:
            raise CanaryViolation("kv-canary: no step was checked: mode is 'none'")
        report = self._totals(self._settle(self._backend)[0])
        require_clean(report, "is the canary attached to the forward?")
        if self._call_order.only_wrote(report):
            raise CanaryViolation(f"kv-canary: {_ONLY_WROTE}")

    def assert_empty(self) -> None:
        """Raise `CanaryViolation` if a slot is still held: allocated, or without `track_allocations`, live."""
        if backend := self._active():
            backend.find_leaks()
            _, pending = self._settle(backend)
            if any(violation.reason is Reason.LEAK for violation in pending):
                raise CanaryViolation(summarise(pending), pending)
            self._deliver(pending)

    def reset(self) -> None:
        """Forget all records, and start the report afresh: what it held moves to its `before_reset`.

        Violations that were pending are logged. Captured graphs stay valid.
        """
        if backend := self._active():
            earlier = merged([self.report()])
            kept, dropped = earlier.violations[:_KEPT_BY_RESET], len(earlier.violations[_KEPT_BY_RESET:])
            dropped += earlier.violations_dropped
            self._before_reset = replace(earlier, violations=kept, violations_dropped=dropped, notes=())
            self._start(backend)

    def close(self) -> None:
        """Wait for the device and deliver what is pending. Afterwards only the results can be read."""
        self._closed = True
        self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def _start(self, backend: Backend) -> None:
        pool = self._pool
        pool.hot.zero_()
        pool.cold.zero_()
        if pool.pins.tensor is not None:
            pool.pins.tensor.zero_()
        if self._poisons_first_use:
            # The pool may hold KV to be adopted, so it cannot be poisoned now. A sweep fingerprints every live slot,
            # and a step can then poison the write slots that still hold these bytes.
            pool.hot[:, 0] = blank_head(State.LIVE)
            backend.sweep()
        if pool.track_allocations:
            pool.hot[:, 0] = blank_head(State.FREE)
        pool.hot[self._reserved, 0] = blank_head(State.RESERVED)
        backend.reset(Counters())
        self._violation_log = violation_log.ViolationLog(self._capacities.per_forward_verify_capacity, pool.rotate)
        self._reported_steps = 0
        self._call_order = CallOrder()
        self._steps_launched = 0

    def _ids_by_row(self, request_ids: RequestIds) -> dict[int, Hashable]:
        if self._was_captured or self._capturing():
            raise validation.error(
                "request_ids cannot be used with CUDA graphs, whose replays the host does not see; use request_id_of"
            )
        if isinstance(request_ids, Mapping):
            return {validation.integer("each row of request_ids", row): name for row, name in request_ids.items()}
        if isinstance(request_ids, str | bytes) or not isinstance(request_ids, Sequence):
            raise validation.error(f"request_ids must be a mapping or a sequence, got {type(request_ids).__name__}")
        return dict(enumerate(request_ids))

    def _findings_flag(self) -> Callable[[], object]:
        """A function that says whether `poll` may have a violation, for a host that can spare no microsecond."""
        return (lambda: False) if self._backend is None else self._backend.has_findings

    def _fingerprints(self, slots: torch.Tensor) -> torch.Tensor:
        """Those on record. It launches none of our kernels, so any stream may ask about slots that no step writes."""
        return self._pool.cold[slots, 0]

    def _capturing(self) -> bool:
        if self._on_gpu and torch.cuda.is_current_stream_capturing():
            self._was_captured = True
            return True
        return False

    def _active(self) -> Backend | None:
        if self._backend is not None:
            if torch.compiler.is_compiling() and not isinstance(self._backend, Uncompiled):
                self._backend = Uncompiled(self._backend)
            if self._closed:
                raise RuntimeError("kv-canary: the canary is closed")
            if self._on_reference and self._capturing():
                raise RuntimeError("kv-canary: the reference backend cannot be captured in a CUDA graph; use 'triton'")
        return self._backend

    def _take(self, backend: Backend) -> Sequence[Violation]:
        violations = self._violation_log.take(backend.news(), self._request_id_of)
        if self._on_violation is not None:
            for violation in violations:
                self._on_violation(violation)
        return violations

    def _settle(self, backend: Backend) -> tuple[Counters, Sequence[Violation]]:
        self._violation_log.waited()
        return backend.counters(), self._take(backend)

    def _totals(self, counters: Counters) -> Report:
        totals, violations = counters._asdict(), self._violation_log.violations
        dropped = totals.pop("violations_found") - len(violations)
        return Report(violations=violations, violations_dropped=dropped, **totals)

    def _deliver(self, violations: Sequence[Violation]) -> None:
        if violations and self._mode == "raise":
            raise CanaryViolation(summarise(violations), violations)
        self._violation_log.log(violations)

    def _check_batch(self, batch: Batch | StateBatch) -> None:
        if isinstance(batch, StateBatch):
            if self._shares:
                raise validation.error("a pool of recurrent states has no pages, so give it kv and not opaque_kv")
            self._has_seen_states = True
        else:
            validation.instance("batch", batch, Batch)
        if self._backend is None:
            return
        bs, capacity = batch.size, min(self._capacities.per_forward_write_req_capacity, MAX_TOKENS)
        if bs > capacity:
            raise validation.error(f"bs={bs} exceeds write_req_capacity={capacity}")
        tokens, capacity = batch.input_ids.numel(), min(self._capacities.per_forward_write_entry_capacity, MAX_TOKENS)
        if tokens > capacity:
            raise validation.error(f"num_tokens={tokens} exceeds write_entry_capacity={capacity}")
        if batch.input_ids.device != self._device:
            first = "req_pool_indices" if batch.seq_lens is None else "seq_lens"
            validation.on_device({first: batch.input_ids}, "the canary", self._device)

    def _run(self, backend: Backend, jobs: Sequence[Job], advance: bool) -> None:
        for job in jobs:
            if job.batch._revalidate():
                self._check_batch(job.batch)
        backend.run(jobs, advance)
        self._steps_launched += advance

    def _retake_shares(self, backend: Backend, batch: Batch | StateBatch) -> None:
        if self._shares:
            backend.retake_shares(self._slots("out_cache_loc", batch.out_cache_loc))

    def _save(self, backend: Backend, slots: torch.Tensor, page_size: int) -> torch.Tensor:
        saved, opaque = backend.save(slots), self._pool.opaque
        return saved if opaque is None else opaque.for_saving(slots, saved, page_size)

    def _restore(
        self, backend: Backend, slots: torch.Tensor, saved: torch.Tensor, check_bytes: bool, page_size: int
    ) -> None:
        """`saved` may be changed."""
        if (opaque := self._pool.opaque) is not None:
            backend.retake_shares(slots)
            saved = opaque.for_restoring(slots, saved, page_size)
        backend.restore(slots, saved, check_bytes)

    def _slots(self, name: str, slots: torch.Tensor, page_size: int = 1) -> torch.Tensor:
        validation.index_tensor(name, slots)
        if self._backend is not None:
            validation.on_device({name: slots}, "the canary", self._device)
        if (size := validation.positive("page_size", page_size, maximum=self._num_slots)) == 1:
            return slots
        # A wild page stays outside the pool, and does not wrap round into it.
        pages = slots.long().clamp(-1, MAX_SLOTS)[:, None]
        return torch.arange(size, device=slots.device).add(pages, alpha=size).flatten()


class _OpenStep:
    """What `step` returns. It runs on every forward, and a class is a few microseconds cheaper than a generator."""

    __slots__ = ("_canary", "_early", "_ids", "_jobs", "_watched")

    def __init__(
        self, canary: Canary, batches: Sequence[Batch | StateBatch], early: bool, ids: dict[int, Hashable] | None
    ) -> None:
        self._canary, self._early, self._ids = canary, early, ids
        self._jobs = [Job(batch, True, not overwrites_its_past(batch), early, ids) for batch in batches]
        self._watched: Sequence[object] = ()

    def __enter__(self) -> None:
        canary = self._canary
        if (backend := canary._active()) is None:
            return
        canary._call_order.unverified_writes = 0
        if self._ids is not None:
            canary._violation_log.name_rows(canary._steps_launched, self._ids)
        if overwriting := [job.batch for job in self._jobs if not job.verify]:
            jobs = [Job(batch, write=False, verify=True, request_ids=self._ids) for batch in overwriting]
            canary._run(backend, jobs, advance=False)
            if canary._watches_states:
                self._watched = [backend.watch_states(each) for each in overwriting if isinstance(each, StateBatch)]
        if canary._poisons_first_use:
            for job in self._jobs:
                if not isinstance(job.batch, StateBatch):  # a kernel may load the zeros that a new state's slot holds
                    backend.poison_untouched(self._write_slots(job))
        if self._early:
            canary._run(backend, self._jobs, advance=True)

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        canary = self._canary
        if (backend := canary._backend) is None:
            return
        if canary._shares:
            for job in self._jobs:
                canary._retake_shares(backend, job.batch)
        if kind is not None:
            self._abandon(backend)
            return
        if self._early:
            for job in self._jobs:
                backend.sweep(self._write_slots(job))
        else:
            canary._run(backend, self._jobs, advance=True)
        for watched in self._watched:
            backend.check_watched(watched)
        if not canary._capturing():
            canary.poll()

    def _abandon(self, backend: Backend) -> None:
        """The forward raised, so its write slots may hold anything."""
        for job in self._jobs:
            slots = self._write_slots(job)
            backend.mark(slots, Mark.ABANDON)
            if self._watched and isinstance(job.batch, StateBatch):
                # They may even hold the state that a second try will leave, so what they held before is forgotten.
                blank = torch.zeros((len(slots), RECORD_WORDS), dtype=torch.int64, device=slots.device)
                backend.restore(slots.masked_fill(slots >= self._canary.num_slots, -1), blank, check_bytes=False)

    def _write_slots(self, job: Job) -> torch.Tensor:
        return self._canary._slots("out_cache_loc", job.batch.out_cache_loc)
