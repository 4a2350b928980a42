"""Surveys a scheduler: which of its pools can be checked, why the others cannot, and what memory the checks need."""

from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from kvcanary import KVView
from kvcanary.records import RECORD_WORDS
from kvcanary.serving.adapter import PoolSpec, Survey
from kvcanary.serving.settings import Settings
from kvcanary.serving.versions import refuse

from . import release
from .release import AttentionPool, DecodeLists, RankPlace, SglangPool, SglangScheduler, StatePool

_FIXED_BYTES = 32 << 20  # workspaces, tables, graphs, and the records of recurrent states
_MOST_REQUESTS = 4096  # that SGLang chooses by itself

Kind = TypeVar("Kind", bound=SglangPool, covariant=True)


@dataclass(frozen=True, eq=False)
class CheckedPool(Generic[Kind]):
    own: Kind
    spec: PoolSpec


@dataclass
class CacheSurvey:
    """What will be checked in one scheduler."""

    full: CheckedPool[AttentionPool]
    window: CheckedPool[AttentionPool] | None = None
    states: CheckedPool[StatePool] | None = None
    lists: DecodeLists | None = None
    checks_mrope: bool = False
    covered: list[str] = field(default_factory=list)
    not_covered: list[str] = field(default_factory=list)

    @property
    def attention_pools(self) -> list[CheckedPool[AttentionPool]]:
        return [self.full, self.window] if self.window else [self.full]

    @property
    def pools(self) -> list[CheckedPool[SglangPool]]:
        return [*self.attention_pools, self.states] if self.states else [*self.attention_pools]

    def for_the_guard(self, place: RankPlace) -> Survey:
        covered = [f"{pool.own.kind}, {len(pool.spec.kv)} tensors" for pool in self.pools] + self.covered
        specs = [pool.spec for pool in self.pools]
        return Survey(pools=specs, covered=covered, not_covered=self.not_covered, rank=place.number, ranks=place.count)


def survey(scheduler: SglangScheduler, settings: Settings) -> CacheSurvey:
    _refuse_what_cannot_be_checked(scheduler, settings)
    found = CacheSurvey(_full_pool(scheduler))
    _add_window(found, scheduler)
    _add_states(found, scheduler)
    _add_lists(found, scheduler)
    if scheduler.is_mrope:
        found.checks_mrope = not (scheduler.speculates or scheduler.flattens_mrope)
        if found.checks_mrope:
            found.covered.append("M-RoPE's axes")
        else:
            found.not_covered.append("M-RoPE's axes, with speculation or an on-policy target")
    if scales := found.full.spec.constants:
        found.covered.append(f"{len(scales)} KV scales")
    if scheduler.offloads:
        found.covered.append("KV's trips to the host")
    if scheduler.speculates:
        found.not_covered.append("the draft model's KV")
    if scheduler.is_multimodal:
        found.not_covered.append("which image or sound a prefix holds, beyond its placeholder ids, unless recomputed")
    if settings.checks().check_unowned and scheduler.page_size > 1:
        found.not_covered.append("NaN in the unwritten rest of a page")
    if not settings.exit_audit:
        found.not_covered.append("that a decode step is fed the token that was sampled, since exit_audit is off")
    return found


def _refuse_what_cannot_be_checked(scheduler: SglangScheduler, settings: Settings) -> None:
    refuse(dict.fromkeys(scheduler.unsupported_features(), True))
    refuse(
        {"an engine on several hosts in abort mode": settings.mode == "abort" and release.spans_hosts()},
        "use raise or log",
    )
    checks = settings.checks()
    for option, is_on in {"track_allocations": checks.track_allocations, "poison": checks.poison}.items():
        features = scheduler.features_that_hide_allocations()
        refuse({f"{feature} with {option}": is_on for feature in features}, f"turn {option} off")


def _checked(own: Kind, scheduler: SglangScheduler, max_tokens: int, **more: Any) -> CheckedPool[Kind]:
    kv, rows = [KVView(tensor, dtype=own.dtype) for tensor in own.tensors], len(scheduler.table)
    spec = PoolSpec(
        num_slots=min(view.num_slots for view in kv),
        page_size=1,  # the table holds slots, even when they are handed out in pages
        max_requests=rows,
        max_new_tokens=max(max_tokens, rows),
        max_tokens=max_tokens,
        kv=kv,
        reserved_slots=range(own.page_size),
        padding_row=0,
        **more,
    )
    return CheckedPool(own, spec)


def _full_pool(scheduler: SglangScheduler) -> CheckedPool[AttentionPool]:
    own = scheduler.attention_pool("full")
    first, scales = own.tensors[0], []
    if first.element_size() == 1:  # only fp8 is scaled
        scales = [scale for scale in scheduler.kv_scales() if scale.device == first.device]
    return _checked(own, scheduler, len(first), constants=scales)


def _add_window(found: CacheSurvey, scheduler: SglangScheduler) -> None:
    if scheduler.has_window and scheduler.offloads:
        found.not_covered.append("the sliding-window layers, with HiCache")
    elif scheduler.has_window:
        found.window = _checked(scheduler.attention_pool("sliding-window"), scheduler, found.full.spec.num_slots)


def _add_states(found: CacheSurvey, scheduler: SglangScheduler) -> None:
    if not scheduler.has_state:
        return
    if obstacles := scheduler.features_that_hide_states():
        found.not_covered.append(f"recurrent state, with {obstacles[0]}")
        return
    unhooked = {"track_allocations": False, "poison": False}  # the allocator of states is not followed
    found.states = _checked(scheduler.state_pool(), scheduler, found.full.spec.num_slots, fixed_checks=unhooked)
    if found.states.own.has_other_state:
        found.not_covered.append("state that is kept beside the recurrent state")


def _add_lists(found: CacheSurvey, scheduler: SglangScheduler) -> None:
    with_window = found.window is not None
    obstacles = scheduler.features_that_hide_lists(with_window)
    unchecked = f"the lists and page tables that {scheduler.decode_backend()} derives from req_to_token"
    if obstacles is None:
        found.not_covered.append(unchecked)
    elif obstacles:
        found.not_covered.append(f"{unchecked}, with {obstacles[0]}")
    else:
        found.lists = scheduler.decode_lists(with_window)
        found.covered.append("the lists that the decode kernel reads")
        found.not_covered.append("the lists that a prefill derives from req_to_token")
        if found.lists.leaves_windows_out:
            found.not_covered.append("the lists of those sliding-window layers that have no checked pool of their own")


def less_our_share(configurator: Any, budget: int) -> int:
    """The bytes that SGLang may give its pools. Our share is reckoned for pools that take the whole budget."""
    if release.spans_hosts():  # each rank sizes its own pool, and another host may not have the switch on
        return budget
    budget = max(0, budget - _FIXED_BYTES)
    sizes = release.pool_sizes(configurator, budget)
    words = RECORD_WORDS * (sizes.full + sizes.window + sizes.host)
    if sizes.window and not sizes.host:  # for the list of each request's window
        words += (sizes.most_requests or _MOST_REQUESTS) * sizes.window_reach + sizes.window
    return max(0, budget - int(8 * words))
