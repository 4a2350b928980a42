"""Surveys a scheduler: which of its pools can be checked, why the others cannot, and what memory the checks need."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

import torch

from kvcanary.records import RECORD_WORDS
from kvcanary.serving.adapter import PoolSpec, Survey
from kvcanary.serving.optional_checks import OptionalChecks
from kvcanary.serving.settings import Settings
from kvcanary.serving.versions import refuse

from . import needs, release
from .release import AttentionPool, DecodeLists, RankPlace, SglangPool, SglangScheduler, StatePool

_FIXED_BYTES = 32 << 20  # workspaces, tables, graphs, and the records of recurrent states
_MOST_REQUESTS = 4096  # that SGLang chooses by itself

Kind = TypeVar("Kind", bound=SglangPool, covariant=True)
Own = TypeVar("Own", bound=SglangPool)


@dataclass(frozen=True, eq=False)
class CheckedPool(Generic[Kind]):
    own: Kind
    spec: PoolSpec

    @property
    def num_tensors(self) -> int:
        return len(self.spec.kv) + len(self.spec.opaque_kv)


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
        covered = [f"{pool.own.kind}, {pool.num_tensors} tensors" for pool in self.pools] + self.covered
        specs = [pool.spec for pool in self.pools]
        return Survey(pools=specs, covered=covered, not_covered=self.not_covered, rank=place.number, ranks=place.ranks)


def survey(scheduler: SglangScheduler, settings: Settings, optional: OptionalChecks) -> CacheSurvey:
    _refuse_what_cannot_be_checked(scheduler, settings, optional)
    found = CacheSurvey(_full_pool(scheduler, settings, follows_weights=optional.is_on(needs.WEIGHTS)))
    parts: dict[str, Callable[[CacheSurvey, SglangScheduler], None]] = {
        needs.WINDOWS: partial(_add_window, settings=settings),
        needs.STATES: _add_states,
        needs.LISTS: _add_lists,
        needs.MROPE: _add_mrope,
    }
    for check, add in parts.items():
        if optional.is_on(check):
            with optional.trying(check):
                add(found, scheduler)
    for pool in found.attention_pools:
        found.not_covered += _gaps_in_opaque_pages(pool.own, scheduler, settings)
    if scales := found.full.spec.constants:
        found.covered.append(f"{len(scales)} KV scales")
    if scheduler.offloads:
        found.covered.append("KV's trips to the host")
    if scheduler.has_draft_model:
        found.not_covered.append("the draft model's KV")
    if scheduler.is_multimodal:
        found.not_covered.append("which image or sound a prefix holds, beyond its placeholder ids, unless recomputed")
    if settings.checks().check_unowned and scheduler.page_size > 1:
        found.not_covered.append("NaN in the unwritten rest of a page")
    if not settings.exit_audit:
        found.not_covered.append("that a decode step is fed the token that was sampled, since exit_audit is off")
    return found


def _refuse_what_cannot_be_checked(scheduler: SglangScheduler, settings: Settings, optional: OptionalChecks) -> None:
    for feature, is_on in scheduler.unsupported_features().items():
        with optional.trying(needs.FEATURES):
            refuse({feature: is_on()})
    refuse(dict.fromkeys(scheduler.unsupported_pools(), True))
    is_aborting, checks = settings.mode == "abort", settings.checks()
    refuse(
        {f"{each} in abort mode": is_aborting for each in scheduler.features_that_forbid_abort()}, "use raise or log"
    )
    for option, is_chosen in {"track_allocations": checks.track_allocations, "poison": checks.poison}.items():
        features = scheduler.features_that_hide_allocations()
        refuse({f"{feature} with {option}": is_chosen for feature in features}, f"turn {option} off")
    # Without its check, each of these would give false alarms, or could not do what was asked.
    depending = {
        "this kind of pool": (needs.PACKED_POOLS, scheduler.has_packed_pool()),
        "speculation": (needs.DRAFTS, scheduler.speculates),
        "HiCache": (needs.HOST_TIER, scheduler.offloads),
        "the memory saver": (needs.WEIGHTS, scheduler.saves_memory),
        "abort mode": (needs.ABORT, is_aborting),
        "track_allocations or poison": (needs.FREES, checks.track_allocations or checks.poison),
    }
    for feature, (check, is_used) in depending.items():
        refuse({f"{needs.RELEASE.name()} with {feature}": is_used and not optional.is_on(check)})


def _checked(own: Own, scheduler: SglangScheduler, max_tokens: int, **more: Any) -> CheckedPool[Own]:
    rows = len(scheduler.table)
    spec = PoolSpec(
        num_slots=own.num_slots,
        page_size=1,  # the table holds slots, even when they are handed out in pages
        max_requests=rows,
        max_new_tokens=max(max_tokens, rows),
        max_tokens=max_tokens,
        kv=own.views,
        opaque_page_size=own.page_size,
        device=None if own.views else scheduler.table.device,
        layers=[(layer,) for layer in own.layers],
        reserved_slots=range(own.page_size),
        padding_row=0,
        **more,
    )
    return CheckedPool(own, spec)


def _obstacle_to_opaque_pages(own: AttentionPool, scheduler: SglangScheduler, settings: Settings) -> str | None:
    obstacles = {
        "poison": settings.checks().poison,  # it would have to know a slot's own bytes
        "HiCache": scheduler.offloads,
        "speculation": own.is_compressed and scheduler.speculates,  # an entry may be written once its drafts are judged
    }
    return next((name for name, applies in obstacles.items() if applies), None)


def _opaque_pages(own: AttentionPool, scheduler: SglangScheduler, settings: Settings) -> list[torch.Tensor]:
    return [] if _obstacle_to_opaque_pages(own, scheduler, settings) else own.opaque_pages


def _gaps_in_opaque_pages(own: AttentionPool, scheduler: SglangScheduler, settings: Settings) -> list[str]:
    gaps = ["the running state of the layers that compress their KV"] if own.is_compressed else []
    if own.opaque_pages:
        tensors = f"{len(own.opaque_pages)} tensors of {own.kind} whose tokens are not rows"
        obstacle = _obstacle_to_opaque_pages(own, scheduler, settings)
        gaps.append(f"the bytes of {tensors}, with {obstacle}" if obstacle else f"the values of {tensors}")
    return gaps


def _full_pool(scheduler: SglangScheduler, settings: Settings, follows_weights: bool) -> CheckedPool[AttentionPool]:
    own, scales = scheduler.attention_pool("full"), []
    # Only fp8 is scaled, and new weights bring new scales.
    if own.views and own.views[0].element_bytes == 1 and follows_weights:
        scales = [scale for scale in scheduler.kv_scales() if scale.device == own.views[0].tensor.device]
    return _checked(own, scheduler, own.num_slots, constants=scales, opaque_kv=_opaque_pages(own, scheduler, settings))


def _add_window(found: CacheSurvey, scheduler: SglangScheduler, settings: Settings) -> None:
    if scheduler.has_window and scheduler.offloads:
        found.not_covered.append("the sliding-window layers, with HiCache")
    elif scheduler.has_window:
        own = scheduler.attention_pool("sliding-window")
        opaque_kv = _opaque_pages(own, scheduler, settings)
        found.window = _checked(own, scheduler, found.full.spec.num_slots, opaque_kv=opaque_kv)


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
    unchecked = f"the lists and page tables that {scheduler.decode_backend_name()} derives from req_to_token"
    if obstacles is None:
        found.not_covered.append(unchecked)
    elif obstacles:
        found.not_covered.append(f"{unchecked}, with {obstacles[0]}")
    else:
        found.lists = scheduler.decode_lists(with_window)
        found.covered.append(needs.LISTS)
        found.not_covered.append("the lists that a prefill derives from req_to_token")
        if found.lists.leaves_windows_out:
            found.not_covered.append("the lists of those sliding-window layers that have no checked pool of their own")


def _add_mrope(found: CacheSurvey, scheduler: SglangScheduler) -> None:
    if not scheduler.is_mrope:
        return
    if scheduler.speculates or scheduler.flattens_mrope():
        found.not_covered.append(f"{needs.MROPE}, with speculation or an on-policy target")
    else:
        found.checks_mrope = True
        found.covered.append(needs.MROPE)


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
