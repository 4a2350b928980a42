"""The canary: validates each call, hands it to a backend, and delivers what that finds."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from operator import attrgetter
from types import TracebackType
from typing import Literal, Self

import torch

from . import configure, ledger, validation
from .backend import Backend, Counters, Job, Mark, Pool, Uncompiled, allocate_words
from .batch import Batch
from .capacities import CanaryLaunchCapacities
from .kv_view import KVView
from .plans import MAX_TOKENS, checked_padding_row
from .records import MAX_SLOTS, RECORD_WORDS, State, blank_head
from .reference import ReferenceBackend
from .report import Report, merged, require_clean
from .violations import CanaryViolation, Reason, Violation, summarise

# More entries than any batch can have, and small enough to add to in int64.
_UNLIMITED = 1 << 61
_INSIDE_COMPILE = (
    "kv-canary: step is inside torch.compile, which then runs the function that holds the block eagerly; "
    "put the block around the compiled call"
)
# What a reset keeps of the violations before it.
_KEPT_BY_RESET = 64


class Canary:
    """Keeps a record beside each slot of one KV pool, and checks that each request reads what it wrote.

    Calls run on the current stream and must be ordered with the engine's own work and with each other. With the
    Triton backend only `wait`, `report`, `reset`, `close` and the two assertions wait for the device.

    Args:
        num_slots: The pool's size. A slot holds one token's KV, in every layer.
        capacities: The most work that one batch may bring.
        kv: Every layer's K and V, as `[slots, ...]` tensors or `KVView`s. With none, only the bookkeeping is checked.
        reserved_slots: The engine's dummy slots, which padding may write to and no request may read.
        padding_row: The `req_pool_indices` value of a padding request. Negative rows always are padding.
        mode: "raise" raises `CanaryViolation`, "log" tells the `kvcanary` logger, and "none" checks nothing.
        track_allocations: Slots start free, and `allocate` and `free` must be told of each that changes hands.
        check_finite: Whether NaN or infinity in new KV is a violation.
        poison: Whether to fill unused KV with a pattern, so that a write that never happened shows.
        kv_audit_bytes: How many bytes of old KV are checked again in each batch.
        on_overflow: What a batch over the verify capacity gets: one run of entries ("rotate"), or none ("skip").
        device: Where the records lie. By default with `kv`, else on the current GPU, else on the CPU.
        backend: "triton" or "reference". "auto" is the first on a GPU, and the second on a CPU.
        on_violation: Called with each `Violation` as it reaches the host, before it is raised or logged.
    """

    def __init__(
        self,
        *,
        num_slots: int,
        capacities: CanaryLaunchCapacities,
        kv: Iterable[torch.Tensor | KVView] = (),
        reserved_slots: Iterable[int] = (),
        padding_row: int | None = None,
        mode: Literal["raise", "log", "none"] = "raise",
        track_allocations: bool = False,
        check_finite: bool = False,
        poison: bool = False,
        kv_audit_bytes: int = 64 << 20,
        on_overflow: Literal["rotate", "skip"] = "rotate",
        device: torch.device | str | int | None = None,
        backend: Literal["auto", "triton", "reference"] = "auto",
        on_violation: Callable[[Violation], object] | None = None,
    ) -> None:
        self._num_slots = validation.positive("num_slots", num_slots, maximum=MAX_SLOTS)
        validation.instance("capacities", capacities, CanaryLaunchCapacities)
        self._capacities = capacities
        self._kv = configure.checked_views(kv, self._num_slots)
        self._reserved = configure.checked_reserved(reserved_slots, self._num_slots)
        padding_row = checked_padding_row(padding_row)
        validation.choice("mode", mode, ("raise", "log", "none"))
        self._mode = mode
        validation.flag("track_allocations", track_allocations)
        validation.flag("check_finite", check_finite)
        if validation.flag("poison", poison):
            configure.check_poisonable(self._kv)
        audit_bytes = validation.non_negative("kv_audit_bytes", kv_audit_bytes)
        validation.choice("on_overflow", on_overflow, ("rotate", "skip"))
        self._device = configure.checked_device(device, self._kv)
        make_backend = configure.choose_backend(backend, self._device)
        self._on_reference = make_backend is ReferenceBackend
        if on_violation is not None and not callable(on_violation):
            raise validation.error(f"on_violation must be callable, got {type(on_violation).__name__}")
        self._on_violation = on_violation

        self._on_gpu = self._device.type == "cuda"
        self._poisons_first_use = poison and track_allocations and bool(self._kv)
        self._closed = False
        self._reported_steps = 0
        self._before_reset: Report | None = None
        self._backend: Backend | None = None
        if mode == "none":
            return
        slot_bytes = sum(view.row_bytes for view in self._kv)
        # An engine may build the canary in inference mode and call it outside.
        with torch.inference_mode(False):
            self._pool = Pool(
                hot=allocate_words((self._num_slots, 2), self._device),
                cold=allocate_words((self._num_slots, 2), self._device),
                kv=self._kv,
                capacities=capacities,
                padding_row=padding_row,
                verify_budget=min(capacities.per_forward_verify_capacity, _UNLIMITED),
                audit_budget=min(max(1, audit_bytes // slot_bytes), _UNLIMITED) if slot_bytes and audit_bytes else 0,
                rotate=on_overflow == "rotate",
                track_allocations=track_allocations,
                check_finite=check_finite,
                poison=poison,
            )
            self._backend = make_backend(self._pool)
        self._start(self._backend)

    # The kernels were set up from these, so they cannot be assigned.
    num_slots = property(attrgetter("_num_slots"), doc="The pool's size.")
    capacities = property(attrgetter("_capacities"), doc="The most work that one batch may bring.")
    kv = property(attrgetter("_kv"), doc="A `KVView` of each tensor that was given.")
    device = property(attrgetter("_device"), doc="Where the records lie.")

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

    def step(self, *batches: Batch) -> AbstractContextManager[None]:
        """Wrap one forward. `batches` describe it, one for each layer group.

        New records are written and prefixes verified when the block ends, since a request may read what another
        writes in the same step. A ring is verified first, since the forward overwrites it. Then this polls, unless a
        CUDA graph is being captured.
        """
        if not batches:
            raise validation.error("step needs at least one batch")
        if torch.compiler.is_compiling():
            warnings.warn(_INSIDE_COMPILE, stacklevel=2)
        for batch in batches:
            self._check_batch(batch)
        return _Step(self, batches)

    def write(self, batch: Batch) -> None:
        """Record and check the batch's new tokens, whose KV is in place. With no forward, this adopts foreign KV."""
        self._check_batch(batch)
        if backend := self._active():
            self._run(backend, [Job(batch, write=True, verify=False)], advance=False)

    def verify(self, batch: Batch) -> None:
        """Check the batch's prefixes, and count a step."""
        self._check_batch(batch)
        if backend := self._active():
            self._uses_callbacks = True
            self._run(backend, [Job(batch, write=False, verify=True)], advance=True)

    def poll(self) -> None:
        """Raise or log each violation that has reached the host since the last call. Never waits for the device."""
        if self._backend is not None:
            self._deliver(self._take(self._backend))

    def wait(self) -> None:
        """Wait for the device, and then `poll`."""
        if self._backend is not None:
            self._deliver(self._settle(self._backend)[1])

    # Slots' lifetimes. A negative or reserved slot is padding in each of these.

    def allocate(self, slots: torch.Tensor) -> None:
        """The allocator handed these slots out: what they held is gone."""
        self._check_slots("slots", slots)
        if backend := self._active():
            backend.mark(slots, Mark.ALLOCATE)

    def free(self, slots: torch.Tensor) -> None:
        """These slots are back with the allocator. Slots that are cached but unreferenced are not free."""
        self._check_slots("slots", slots)
        if backend := self._active():
            backend.mark(slots, Mark.FREE)

    def copy(self, src: torch.Tensor, dst: torch.Tensor) -> None:
        """The engine has copied KV from `src` to `dst`: move the records too, and check the bytes."""
        self._check_slots("src", src)
        self._check_slots("dst", dst)
        validation.length("dst", dst, len(src))
        if backend := self._active():
            backend.restore(dst, backend.save(src), check_bytes=True)

    def save(self, slots: torch.Tensor) -> torch.Tensor:
        """The slots' records as an int64 `[n, 4]` tensor that any canary can restore."""
        self._check_slots("slots", slots)
        if backend := self._active():
            return backend.save(slots)
        return torch.zeros((len(slots), RECORD_WORDS), dtype=torch.int64, device=self.device)

    def restore(self, slots: torch.Tensor, saved: torch.Tensor, *, check_bytes: bool = True) -> None:
        """The engine has loaded KV into `slots`: give them the `saved` records, and check the bytes.

        With `check_bytes=False` fresh fingerprints are taken instead, for KV that was sharded differently.
        """
        self._check_slots("slots", slots)
        validation.instance("saved", saved, torch.Tensor)
        if saved.ndim != 2 or saved.shape[1] != RECORD_WORDS:
            raise validation.error(f"saved must be 2-D with {RECORD_WORDS} columns, got shape {tuple(saved.shape)}")
        validation.int64("saved", saved)
        validation.length("saved", saved, len(slots))
        validation.in_memory("saved", saved)
        validation.flag("check_bytes", check_bytes)
        if backend := self._active():
            aligned = torch.empty(saved.shape, dtype=torch.int64, device=self._device)
            backend.restore(slots, aligned.copy_(saved, non_blocking=self._on_gpu), check_bytes)

    def sweep(self) -> None:
        """Check the KV bytes of every live slot, idle ones too."""
        if backend := self._active():
            backend.sweep()

    # Results

    def report(self) -> Report:
        """Wait for the device and describe everything so far. Violations that were pending are logged, not raised."""
        if self._backend is None:
            return Report(notes=("mode is 'none', so nothing is checked",))
        counters, pending = self._settle(self._backend)
        self._ledger.log(pending)
        notes = configure.blind_spots(self._pool)
        if self._poisons_first_use and self._uses_callbacks:
            notes.append("without step, poison does not cover a slot until it has been freed")
        if self._closed:
            notes.append("the canary is closed")
        elif counters.steps and counters.steps == self._reported_steps:
            notes.append("no step has run since the last report")
        self._reported_steps = counters.steps
        return replace(self._totals(counters), notes=tuple(notes), before_reset=self._before_reset)

    def assert_clean(self) -> None:
        """Raise `CanaryViolation` if anything was found since the last reset, or if no real request was checked."""
        if self._backend is None:
            raise CanaryViolation("kv-canary: no step was checked: mode is 'none'")
        require_clean(self._totals(self._settle(self._backend)[0]), "is the canary attached to the forward?")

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
        if self._poisons_first_use:
            # The pool may hold KV to be adopted, so it cannot be poisoned now. A sweep fingerprints every live slot,
            # and a step can then poison the write slots that still hold these bytes.
            backend.reset(Counters())
            pool.hot[:, 0] = blank_head(State.LIVE)
            backend.sweep()
        if pool.track_allocations:
            pool.hot[:, 0] = blank_head(State.FREE)
        pool.hot[self._reserved, 0] = blank_head(State.RESERVED)
        backend.reset(Counters())
        self._ledger = ledger.Ledger(self._capacities.per_forward_verify_capacity, pool.rotate)
        self._reported_steps = 0
        self._uses_callbacks = False

    def _capturing(self) -> bool:
        return self._on_gpu and torch.cuda.is_current_stream_capturing()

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
        violations = self._ledger.take(backend.news())
        if self._on_violation is not None:
            for violation in violations:
                self._on_violation(violation)
        return violations

    def _settle(self, backend: Backend) -> tuple[Counters, Sequence[Violation]]:
        return backend.counters(), self._take(backend)

    def _totals(self, counters: Counters) -> Report:
        totals, violations = counters._asdict(), self._ledger.violations
        dropped = totals.pop("violations_found") - len(violations)
        return Report(violations=violations, violations_dropped=dropped, **totals)

    def _deliver(self, violations: Sequence[Violation]) -> None:
        if violations and self._mode == "raise":
            raise CanaryViolation(summarise(violations), violations)
        self._ledger.log(violations)

    def _check_batch(self, batch: Batch) -> None:
        validation.instance("batch", batch, Batch)
        if self._backend is None:
            return
        bs, capacity = batch.req_pool_indices.numel(), min(self._capacities.per_forward_write_req_capacity, MAX_TOKENS)
        if bs > capacity:
            raise validation.error(f"bs={bs} exceeds write_req_capacity={capacity}")
        tokens, capacity = batch.input_ids.numel(), min(self._capacities.per_forward_write_entry_capacity, MAX_TOKENS)
        if tokens > capacity:
            raise validation.error(f"num_tokens={tokens} exceeds write_entry_capacity={capacity}")
        if batch.req_pool_indices.device != self._device:
            validation.on_device({"req_pool_indices": batch.req_pool_indices}, "the canary", self._device)

    def _run(self, backend: Backend, jobs: Sequence[Job], advance: bool) -> None:
        for job in jobs:
            if job.batch._revalidate():
                self._check_batch(job.batch)
        backend.run(jobs, advance)

    def _check_slots(self, name: str, slots: torch.Tensor) -> None:
        validation.index_tensor(name, slots)
        if self._backend is not None:
            validation.on_device({name: slots}, "the canary", self.device)


class _Step:
    """A class, not a generator: this runs on every forward, and is a few microseconds cheaper so."""

    __slots__ = ("_batches", "_canary")

    def __init__(self, canary: Canary, batches: Sequence[Batch]) -> None:
        self._canary = canary
        self._batches = batches

    def __enter__(self) -> None:
        canary = self._canary
        if (backend := canary._active()) is None:
            return
        if rings := [Job(batch, write=False, verify=True) for batch in self._batches if batch.ring]:
            canary._run(backend, rings, advance=False)
        if canary._poisons_first_use:
            for batch in self._batches:
                canary._check_slots("out_cache_loc", batch.out_cache_loc)
                backend.poison_untouched(batch.out_cache_loc)

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        canary = self._canary
        if (backend := canary._backend) is None:
            return
        if kind is not None:
            for batch in self._batches:
                canary._check_slots("out_cache_loc", batch.out_cache_loc)
                backend.mark(batch.out_cache_loc, Mark.ABANDON)
            return
        canary._run(backend, [Job(batch, True, not batch.ring) for batch in self._batches], advance=True)
        if not canary._capturing():
            canary.poll()
