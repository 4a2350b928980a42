"""Steps that Hypothesis draws and shrinks: healthy ones, ones with garbage in their tensors, and the public cases."""

from dataclasses import replace
from typing import Any

from hypothesis import strategies as st

from .._bounds import rarely, sizes
from .._forward.batch_case import BatchCase
from .._forward.batch_fields import MAX_LENGTH, RequestCase
from .._forward.batch_form import BatchForm
from .._forward.batches import batches
from .._forward.damage.garbage import GARBAGE_CALLS, GARBAGE_TENSORS
from .._forward.faults import FaultCase, faults
from .._forward.kv_layouts import KVLayout, kv_layouts
from .._forward.ranges import RANGE_KINDS, RangeCase, range_batches
from .._forward.states import STATE_KINDS, StateCase, state_batches
from .._forward.step_case import Damage, RequestGroup, StepCase

OneStep = StepCase | BatchCase | FaultCase | RangeCase | StateCase | KVLayout

STRICT: dict[str, Any] = {"track_allocations": True, "check_finite": True, "poison": True}
# Interpreting small tiles takes time in proportion to the batch, so a batch of more tokens than this keeps real ones.
_SMALL_BATCH = 1000
_WILD = (-1, 0, -2, 2**30 - 1, 2**30, 2**31 - 1, -(2**31), 2**31, 2**32, 2**32 + 1, 2**63 - 1, -(2**63) + 1)


def as_step(case: OneStep) -> StepCase:
    """A layout becomes a small step over it, with every check on."""
    match case:
        case StepCase():
            return case
        case BatchCase():
            return StepCase.of(case)
        case KVLayout():
            return StepCase.of(BatchCase((RequestCase(5, 6),), seed=case.seed), kv=case, **STRICT)
        case _:
            return case._as_step()


def with_small_tiles(case: StepCase) -> StepCase:
    """Unless the batch is large."""
    tokens = sum(request.prefix_len + request.extend_len for request in case.expanded.healthy.requests)
    return replace(case, small_tiles=tokens <= _SMALL_BATCH)


def garbage(target: str, place: int = 0, hits: int = 1, value: int = 0, added: bool = False) -> Damage:
    """Overwrite `hits` neighbouring elements of the tensor `target`; or, with one of GARBAGE_CALLS, harm such slots."""
    place %= MAX_LENGTH
    if target in GARBAGE_CALLS:
        variant = GARBAGE_CALLS.index(target)
        return Damage("garbage_slots", place, variant, layer=place // 3, byte=place // 7, hits=hits, value=value)
    kind = "garbage_added" if added else "garbage_written"
    return Damage(kind, place, GARBAGE_TENSORS.index(target), hits=hits, value=value)


def with_garbage(case: StepCase, *pieces: Damage) -> StepCase:
    """Each piece goes to the real request that its place picks. A batch with none gains an empty one."""
    groups = list(case.requests)
    if pieces and all(group.padding for group in groups):
        groups.append(RequestGroup())
    real = [index for index, group in enumerate(groups) if not group.padding]
    for piece in pieces:
        index = real[piece.place // 2 % len(real)]
        groups[index] = replace(groups[index], damage=(*groups[index].damage, piece))
    return replace(case, requests=tuple(groups))


def with_budgets(case: StepCase, verify: int | None, audit: int | None) -> StepCase:
    """Each is taken modulo one more than the batch's entries, so that it binds."""
    modulus = case.entries() + 1
    verify_budget = None if verify is None else max(1, verify % modulus)
    return replace(case, verify_budget=verify_budget, audit_budget=None if audit is None else audit % modulus)


@st.composite
def healthy_steps(draw: st.DrawFn) -> StepCase:
    small = batches(min_requests=1, max_prefix_len=40, max_extend_len=36, max_vocab_size=2**32 - 1)
    case = StepCase.of(
        draw(small | batches(min_requests=1, max_requests=4, min_extend_len=1) | batches()),
        kv=draw(kv_layouts(min_layers=0, max_layers=3, max_heads=4, max_head_dim=20)),
        form=BatchForm(table_int32=draw(st.booleans()), table_slack=draw(st.integers(0, 2))),
        on_overflow=draw(rarely("skip", "rotate")),
        step=draw(st.integers(0, 100) | st.sampled_from([2**31 - 1, 2**32, 2**40 - 1, 2**40 + 5])),
        calls=draw(rarely("callbacks", "step")),
        **dict.fromkeys(STRICT, draw(st.booleans())),
    )
    case = with_budgets(case, draw(st.none() | st.integers(1, 5000)), draw(st.none() | st.integers(0, 5000)))
    return with_small_tiles(case) if draw(st.booleans()) else case


def garbage_steps() -> st.SearchStrategy[StepCase]:
    pieces = st.builds(
        garbage,
        target=st.sampled_from(("req_to_token", "free", "kv")) | st.sampled_from(GARBAGE_TENSORS + GARBAGE_CALLS),
        place=st.integers(0, MAX_LENGTH - 1),
        hits=st.just(1) | sizes(1, 600, (16,)),
        value=st.integers(-2, 20) | st.sampled_from(_WILD),
        added=st.booleans(),
    )
    some = st.lists(pieces, min_size=1, max_size=4)
    return st.builds(lambda case, pieces: with_garbage(case, *pieces), healthy_steps(), some)


def _in_either_tiles(cases: st.SearchStrategy[OneStep]) -> st.SearchStrategy[OneStep]:
    return st.builds(lambda case, small: with_small_tiles(as_step(case)) if small else case, cases, st.booleans())


def fault_steps() -> st.SearchStrategy[OneStep]:
    return _in_either_tiles(faults())


def _healthy_or_planted(cases: st.SearchStrategy[Any], kinds: tuple[str, ...]) -> st.SearchStrategy[OneStep]:
    """The step that a public case builds, or the one that its `plant` does."""
    planted = st.builds(lambda case, kind: case._with_a_victim(kind), cases, st.sampled_from(kinds))
    return _in_either_tiles(cases | planted)


def range_steps() -> st.SearchStrategy[OneStep]:
    return _healthy_or_planted(range_batches(), RANGE_KINDS)


def state_steps() -> st.SearchStrategy[OneStep]:
    return _healthy_or_planted(state_batches(), STATE_KINDS)
