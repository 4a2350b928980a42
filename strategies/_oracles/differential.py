"""Runs the reference and the kernels side by side, and holds every word of their results equal."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from typing import Generic, TypeVar

import torch

from kvcanary import Canary, Report, Violation
from kvcanary.backend import allocator
from kvcanary.ledger import quiet
from kvcanary.records import ROW_MASK

from .._forward.stage import Stage

S = TypeVar("S", bound=Stage)
T = TypeVar("T")

_GUARD_WORDS = 64
_GUARD = 0x5A5A5A5A5A5A5A5A
CPU = torch.device("cpu")


class Finding(AssertionError):
    """A property does not hold. `slots` are marked when the case is drawn: by default, those of `violations`."""

    def __init__(self, message: str, slots: Iterable[int | None] = (), violations: Sequence[Violation] = ()) -> None:
        super().__init__(message)
        self.slots, self.violations = frozenset(slots or (violation.slot for violation in violations)), violations


def subject_backend() -> str:
    """Where Triton cannot be installed, the reference is still held to the other two oracles."""
    return "triton" if find_spec("triton") else "reference"


@contextmanager
def _small_tiles(device: torch.device) -> Iterator[None]:
    """Make small cases cross tile edges and go round every loop.

    On a GPU only the grids shrink: other tiles would be other binaries than those that users run.
    """
    from kvcanary.kernels.tuning import current_tuning, tuned

    tuning = replace(current_tuning(), max_programs=2)
    if device.type == "cpu":
        tuning = replace(tuning, plan_blocks=((2, 4), (4, 4)), search_fan=2, kv_batch=2, carry_block=32)
        tuning = replace(tuning, write_tile=16, verify_tile=16, slow_tile=16, slots_tile=16)
    with tuned(tuning):
        yield


@contextmanager
def _wide_kv_tiles() -> Iterator[None]:
    """In the interpreter a tile's width is free and each program is slow."""
    from kvcanary.kernels.tuning import current_tuning, tuned

    with tuned(replace(current_tuning(), kv_tile_words=1 << 16)):
        yield


class Pair(Generic[S]):
    """The reference on the CPU and the kernels on `device`, each on a stage of its own."""

    def __init__(self, make_stage: Callable[[torch.device], S], device: torch.device, small_tiles: bool) -> None:
        self._guarded: list[torch.Tensor] = []
        self._device = device
        self.stages = (make_stage(CPU), make_stage(device))
        reference = Canary(**self.stages[0].options, backend="reference")
        with ExitStack() as stack:
            stack.enter_context(self._guarding())
            if subject_backend() == "triton" and small_tiles:
                stack.enter_context(_small_tiles(device))
            if subject_backend() == "triton" and device.type == "cpu":
                stack.enter_context(_wide_kv_tiles())
            subject = Canary(**self.stages[1].options, backend=subject_backend())  # type: ignore[arg-type]
        self.canaries = (reference, subject)
        self._seen = [0, 0]

    def adopt(self, step: int = 0) -> None:
        """Give both the batch's past, and `step` steps behind them.

        The reference works it out for both: the kernels write prefixes in other cases, and the interpreter is slow.
        """
        reference, subject = self.canaries
        self.stages[0].adopt(reference)
        self._copy_records()
        assert reference._backend is not None
        assert subject._backend is not None
        counters = reference._backend.counters()._replace(steps=step)
        reference._backend.reset(counters)
        subject._backend.reset(counters)

    def run(self, action: Callable[[S, Canary], T]) -> tuple[T, T]:
        with self._guarding(), quiet():
            return action(self.stages[0], self.canaries[0]), action(self.stages[1], self.canaries[1])

    def compare(self, contested: torch.Tensor | None = None, alike: bool = True) -> Report:
        """Raise a `Finding` at any difference, and return the kernels' report of what was new.

        `contested` slots were stored to twice in one launch, where on a GPU either store may win. If the stores were
        `alike`, only the writer's row is left out of the comparison; otherwise, those records and the violations are.
        """
        with quiet():
            reports = [canary.report() for canary in self.canaries]
        for side, report in enumerate(reports):
            reports[side] = replace(report, violations=report.violations[self._seen[side] :])
            self._seen[side] = len(report.violations)
        records = [torch.cat([canary._pool.hot, canary._pool.cold], 1).cpu() for canary in self.canaries]
        found = [Counter(report.violations) for report in reports]
        if contested is not None and len(contested) and self._device.type != "cpu":
            raced = set(contested.tolist())
            for side, words in enumerate(records):
                words[contested, 3] &= ~ROW_MASK
                words[contested] *= alike
                found[side] = Counter(
                    replace(v, writer_row=None) if v.slot in raced else v for v in reports[side].violations if alike
                )
        if found[0] != found[1]:
            missing, extra = list((found[0] - found[1]).elements()), list((found[1] - found[0]).elements())
            lines = [_describe("only the reference reports", missing), _describe("only the kernels report", extra)]
            raise Finding("\n".join(filter(None, lines)), violations=missing + extra)
        if differing := (records[0] != records[1]).any(1).nonzero()[:, 0].tolist():
            shown = [" ".join(f"{word % 2**64:016x}" for word in side[differing[0]].tolist()) for side in records]
            message = f"slot {differing[0]}'s record differs\n  reference {shown[0]}\n  kernels   {shown[1]}"
            raise Finding(message, differing)
        totals = [replace(report, violations=()).to_dict() for report in reports]
        if wrong := {name: (value, totals[1][name]) for name, value in totals[0].items() if value != totals[1][name]}:
            raise Finding(f"totals differ (reference, kernels): {wrong}")
        self._compare_memory()
        self._copy_records()
        return reports[1]

    def _copy_records(self) -> None:
        source, target = (canary._pool for canary in self.canaries)
        target.hot.copy_(source.hot)
        target.cold.copy_(source.cold)

    def _compare_memory(self) -> None:
        bands = [band for words in self._guarded for band in (words[:_GUARD_WORDS], words[-_GUARD_WORDS:])]
        if (torch.cat(bands) != _GUARD).any():
            raise Finding("a kernel stored outside its buffers")
        for number, views in enumerate(zip(*(stage.kv for stage in self.stages), strict=True)):
            # Whole storages, so that the gaps between rows are compared too.
            ours, theirs = (bytes_of(view.tensor) for view in views)
            if not torch.equal(ours, theirs):
                raise Finding(f"the bytes of kv[{number}] differ")

    @contextmanager
    def _guarding(self) -> Iterator[None]:
        def allocate(shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
            self._guarded.append(torch.full((torch.Size(shape).numel() + 2 * _GUARD_WORDS,), _GUARD, device=device))
            return self._guarded[-1][_GUARD_WORDS:-_GUARD_WORDS].view(shape)

        token = allocator.set(allocate)
        try:
            yield
        finally:
            allocator.reset(token)


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage()).cpu()


def _describe(title: str, violations: list[Violation]) -> str:
    return "\n  ".join([f"{title}:", *map(repr, violations[:5])]) if violations else ""
