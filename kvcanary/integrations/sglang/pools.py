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

from . import needs, release, release_transfers
from .release import AttentionPool, DecodeLists, RankPlace, SglangPool, SglangScheduler, StatePool
from .release_transfers import DraftModel, StateCommits

_FIXED_BYTES = 32 << 20  # workspaces, tables, graphs, and the records of recurrent states
_MOST_REQUESTS = 4096  # that SGLang chooses by itself
# For a pool whose allocator is not followed, or whose writes are not within a step.
_UNTRACKED = {"track_allocations": False, "poison": False}
_PACKED = "KV that is packed in blocks or pages"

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
    draft: CheckedPool[AttentionPool] | None = None
    first_heads: dict[CheckedPool[SglangPool], int] = field(default_factory=dict)  # where KV may leave this worker
    lists: DecodeLists | None = None
    checks_mrope: bool = False
    covered: list[str] = field(default_factory=list)
    not_covered: list[str] = field(default_factory=list)

    @property
    def attention_pools(self) -> list[CheckedPool[AttentionPool]]:
        return [self.full, self.window] if self.window else [self.full]

    @property
    def served_pools(self) -> list[CheckedPool[SglangPool]]:
        """Those of the served model."""
        return [*self.attention_pools, self.states] if self.states else [*self.attention_pools]

    @property
    def pools(self) -> list[CheckedPool[SglangPool]]:
        return [*self.served_pools, self.draft] if self.draft else self.served_pools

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
        needs.DRAFT_KV: _add_draft,
    }
    if (scheduler.speculates or scheduler.offloads) and not optional.is_on(needs.MOVED_STATES):
        del parts[needs.STATES]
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
    if scheduler.offloads and release_transfers.has_storage():
        found.covered.append("KV that returns from storage")
    if scheduler.role != "null":
        found.covered.append(f"KV that is handed over {'to' if scheduler.role == 'prefill' else 'by'} another worker")
    may_get_storage = scheduler.offloads and optional.is_on(needs.STORAGE) and _has_rows_of_heads(scheduler)
    if scheduler.role != "null" or may_get_storage:
        _number_the_heads(found, scheduler)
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
        "disaggregation": (needs.HAND_OVERS, scheduler.role != "null"),
        "the memory saver": (needs.WEIGHTS, scheduler.saves_memory),
        "abort mode": (needs.ABORT, is_aborting),
        "track_allocations or poison": (needs.FREES, checks.track_allocations or checks.poison),
    }
    for feature, (check, is_used) in depending.items():
        refuse({f"{needs.RELEASE.name()} with {feature}": is_used and not optional.is_on(check)})
    if scheduler.role != "null":
        hiding = release_transfers.features_that_hide_hand_overs(scheduler) | {
            _PACKED: not _has_rows_of_heads(scheduler)
        }
        refuse({f"disaggregation with {feature}": is_on for feature, is_on in hiding.items()})
    if scheduler.offloads and release_transfers.has_storage():
        refuse_unchecked_storage(scheduler, optional)


def refuse_unchecked_storage(scheduler: SglangScheduler, optional: OptionalChecks) -> None:
    refuse({f"{needs.RELEASE.name()} with HiCache's storage": not optional.is_on(needs.STORAGE)})
    hiding = release_transfers.features_that_hide_storage(scheduler) | {_PACKED: not _has_rows_of_heads(scheduler)}
    refuse({f"HiCache's storage with {feature}": is_on for feature, is_on in hiding.items()})


def _has_rows_of_heads(scheduler: SglangScheduler) -> bool:
    """Receipts are taken head by head. The scales of FP4, and the keys of an indexer, do not lie so."""
    if scheduler.has_packed_pool():
        return False
    own = scheduler.attention_pool("full")
    return not own.opaque_pages and own.views[0].dtype.is_floating_point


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
    moving = StateCommits(scheduler).obstacles() if scheduler.speculates else {}
    if scheduler.offloads:
        moving["checkpoints that are kept only on the host"] = release_transfers.keeps_states_only_on_the_host(
            scheduler
        )
    if obstacles := [*scheduler.features_that_hide_states(), *(feature for feature, is_on in moving.items() if is_on)]:
        found.not_covered.append(f"recurrent state, with {obstacles[0]}")
        return
    found.states = _checked(scheduler.state_pool(), scheduler, found.full.spec.num_slots, fixed_checks=_UNTRACKED)
    if found.states.own.has_other_state:
        found.not_covered.append("state that is kept beside the recurrent state")


def _add_draft(found: CacheSurvey, scheduler: SglangScheduler) -> None:
    if not scheduler.has_draft_model:
        return
    model = DraftModel(scheduler)
    if obstacles := model.obstacles():
        found.not_covered.append(f"{needs.DRAFT_KV}, with {obstacles[0]}")
    elif (own := model.pool()).opaque_pages:
        found.not_covered.append(f"{needs.DRAFT_KV}, with tokens that are not rows")
    elif own.num_slots < found.full.spec.num_slots:
        found.not_covered.append(f"{needs.DRAFT_KV}, with a pool that has slots of its own")
    else:
        found.draft = _checked(own, scheduler, found.full.spec.num_slots, fixed_checks=_UNTRACKED)
        found.not_covered.append("which tokens the draft model is fed")


def _number_the_heads(found: CacheSurvey, scheduler: SglangScheduler) -> None:
    for pool in found.pools:
        if pool is found.states:
            found.first_heads[pool] = release_transfers.attention_rank()
        else:
            runner = DraftModel(scheduler).runner if pool is found.draft else scheduler.runner
            found.first_heads[pool] = release_transfers.first_head(runner, pool.spec.kv[0].row_shape[0])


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
    if scheduler.speculates or scheduler.flattens_mrope() or scheduler.role == "decode":
        found.not_covered.append(f"{needs.MROPE}, with speculation, an on-policy target or a prefill elsewhere")
    else:
        found.checks_mrope = True
        found.covered.append(needs.MROPE)


def less_our_share(configurator: Any, budget: int) -> int:
    """The bytes that SGLang may give its pools. Our share is reckoned for pools that take the whole budget."""
    if release.spans_hosts():  # each rank sizes its own pool, and another host may not have the switch on
        return budget
    budget = max(0, budget - _FIXED_BYTES)
    sizes = release.pool_sizes(configurator, budget)
    words = RECORD_WORDS * (sizes.full + sizes.window + sizes.host + sizes.draft)
    if sizes.window and not sizes.host:  # for the list of each request's window
        words += (sizes.most_requests or _MOST_REQUESTS) * sizes.window_reach + sizes.window
    return max(0, budget - int(8 * words))
