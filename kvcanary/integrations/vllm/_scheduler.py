"""In the scheduler's process: tells workers what vLLM does not, and fails the victims that they name."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.request import RequestStatus

from kvcanary.serving.patches import Hook, ReportingPatches
from kvcanary.serving.reporter import Reporter
from kvcanary.serving.settings import Settings
from kvcanary.serving.status_files import Victims
from kvcanary.violations import CanaryViolation

from ._prompts import Loaded
from ._release import VLLM, engine_key


@dataclass
class Notes:
    """Travels with each `SchedulerOutput`, as its attribute `kvcanary`."""

    pages: list[tuple[bool, list[int]]] = field(default_factory=list)  # whether they were allocated or freed, in order
    emptied_at: int = 0  # how many of those came before the prefix cache was last reset
    salts: dict[str, str] = field(default_factory=dict)  # of the new requests that have one
    arrived: list[Loaded] = field(default_factory=list)  # since the last step
    arriving: list[Loaded] = field(default_factory=list)  # during this step's forward
    starts_a_load: bool = False  # that runs beside the forward

    def anon_repr(self) -> str:
        """What vLLM logs of it when a step fails. Salts are secrets."""
        return "Notes(...)"


# Those of most decode steps. Nothing is ever added to them.
_NO_NOTES = Notes()

# Workers in the scheduler's own process, by engine: with no busy loop, nothing else tells them that it is idle.
local_workers: dict[str, Any] = {}


class SchedulerWatch:
    def __init__(self, scheduler: Any, settings: Settings) -> None:
        self._scheduler, self._settings = scheduler, settings
        self._noted: Notes | None = None
        self._held: set[int] = set()
        self._failed: list[Any] = []  # requests, in the step that is being answered
        self._patches = patches = ReportingPatches(self._break_down, harmless=settings.mode == "log")
        self._key, manager = engine_key(scheduler.vllm_config), scheduler.kv_cache_manager
        self._victims = Victims(self._key) if settings.mode != "log" else None
        self._tells_frees = settings.canary.get("track_allocations") or settings.canary.get("poison")
        try:
            patches.follow(scheduler, "schedule", self._scheduled)
            takes_victims = self._take_victims if self._victims else None
            patches.follow(scheduler, "update_from_output", self._updated, takes_victims)
            # In a plain pool the next write replaces a block's old records, so no worker needs to hear of it.
            cache = scheduler.kv_cache_config
            is_plain = len(cache.kv_cache_groups) == 1 and not cache.needs_kv_cache_zeroing
            if not is_plain or self._tells_frees or scheduler.connector is not None:
                patches.follow(manager.block_pool, "get_new_blocks", self._allocated)
            if self._tells_frees:
                patches.wrap(manager.block_pool, "free_blocks", self._free)
                patches.wrap(manager.block_pool, "reset_prefix_cache", self._reset)
            if scheduler.connector is not None:
                patches.wrap(manager, "allocate_slots", self._allocate_slots)
                patches.wrap(scheduler, "_update_waiting_for_remote_kv", self._arrive)
        except Exception:
            patches.undo()
            raise

    def _break_down(self, error: Exception) -> None:
        if not isinstance(error, CanaryViolation):
            Reporter(self._settings, VLLM.name(), "the scheduler").failed(str(error))

    @property
    def _notes(self) -> Notes:
        """For the next step."""
        self._noted = self._noted or Notes()
        return self._noted

    def _scheduled(self, output: Any, *args: Any, **kwargs: Any) -> None:
        output.kvcanary = self._notes if self._noted or output.scheduled_new_reqs else _NO_NOTES
        self._noted = None
        for new in output.scheduled_new_reqs:
            request = self._scheduler.requests[new.req_id]
            if request.cache_salt:
                output.kvcanary.salts[new.req_id] = request.cache_salt
            output.kvcanary.arriving += self._loaded(request, new.num_computed_tokens)

    # vLLM keeps cached blocks in its free queue. To a canary a block is free with no reference and no hash.

    def _allocated(self, blocks: list[Any], *args: Any, **kwargs: Any) -> None:
        ids = [block.block_id for block in blocks]
        if self._tells_frees:
            self._notes.pages.append((False, [page for page in ids if page in self._held]))
            self._held.update(ids)
        self._notes.pages.append((True, ids))

    def _free(self, original: Hook, ordered_blocks: Iterable[Any], *args: Any, **kwargs: Any) -> None:
        blocks = [block for block in ordered_blocks if not block.is_null]
        original(blocks, *args, **kwargs)
        freed = [block.block_id for block in blocks if block.ref_cnt == 0 and block.block_hash is None]
        self._held.difference_update(freed)
        # More releases than references is a double free, even of a block that the cache had kept.
        self._notes.pages.append((False, freed + 2 * [block.block_id for block in blocks if block.ref_cnt < 0]))

    def _reset(self, original: Hook) -> bool:
        if is_empty := original():
            self._notes.pages.append((False, list(self._held)))
            self._notes.emptied_at, self._held = len(self._notes.pages), set()
        return is_empty

    def _allocate_slots(self, original: Hook, request: Any, *args: Any, **kwargs: Any) -> Any:
        start = request.num_computed_tokens + kwargs.get("num_new_computed_tokens", 0)
        blocks = original(request, *args, **kwargs)
        if blocks is not None and (count := kwargs.get("num_external_computed_tokens")):
            request.kvcanary_loaded = (start, start + count)
            self._notes.starts_a_load |= bool(kwargs.get("delay_cache_blocks"))
        return blocks

    def _arrive(self, original: Hook, request: Any) -> None:
        """These blocks now enter the prefix cache, so others may read them although this request never runs."""
        self._notes.arrived += self._loaded(request, request.num_computed_tokens)
        original(request)

    def _loaded(self, request: Any, computed: int) -> list[Loaded]:
        """If a load has failed in part, `computed` ends before that part."""
        start, end = vars(request).pop("kvcanary_loaded", (0, 0))
        if start >= (end := min(end, computed)):
            return []
        return [Loaded.of(request, start, end, self._scheduler.kv_cache_manager.get_block_ids(request.request_id))]

    def _take_victims(self, *args: Any, **kwargs: Any) -> None:
        self._failed = self._fail_victims(*self._victims.take()) if self._victims else []

    def _updated(self, outputs: Any, *args: Any, **kwargs: Any) -> None:
        for request in self._failed:
            output = EngineCoreOutput(
                request_id=request.request_id,
                new_token_ids=[],
                finish_reason=request.get_finished_reason(),
                events=request.take_events(),
                trace_headers=request.trace_headers,
            )
            outputs.setdefault(request.client_index, EngineCoreOutputs()).outputs.append(output)
        scheduler = self._scheduler
        if (scheduler.running and not scheduler.pause_state) or self._key not in local_workers:
            return
        if not scheduler.has_unfinished_requests():  # a pause hides them. Its victims wait for the next outputs
            local_workers[self._key].idle(is_paused := bool(scheduler.running))
            if not is_paused:
                self._take_victims()

    def _fail_victims(self, request_ids: set[str], pages: set[int]) -> list[Any]:
        """Before this step's tokens are handed out. All of a victim's pages go, since what it computed is in doubt."""
        if not (request_ids or pages):
            return []
        scheduler = self._scheduler
        for name in request_ids & scheduler.requests.keys():
            pages.update(*scheduler.kv_cache_manager.get_block_ids(name))
        failed = scheduler.finish_requests(request_ids, RequestStatus.FINISHED_ERROR)
        scheduler.kv_cache_manager.block_pool.evict_blocks(pages)
        return failed
