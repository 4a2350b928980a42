"""Launches the kernels. A step is begin, write and fingerprint where needed, and verify: no copy, event or wait."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from ..addressing import addressing_of
from ..backend import CanaryState, Counters, Job, Mark, News, allocate_words
from ..batch import StateBatch
from ..records import CONSTANT_PIECES, MAX_TAIL_PAGE, RECORD_WORDS, RESERVED_SLOTS, SAMPLED
from ..violations import Reason
from . import const, launch
from .arguments import (
    BudgetArgs,
    DigestArgs,
    KVArgs,
    PinArgs,
    PoolArgs,
    RequestArgs,
    TableArgs,
    TokenArgs,
    UnownedArgs,
    digest_args,
    indices,
    request_args,
    table_args,
    token_args,
)
from .buffers import WatchList, Workspace
from .catalogue import begin_name, kv_slots, variants
from .constant_tensors import ConstantTable
from .host_log import HostLog
from .kv_table import KVTable
from .tuning import current_tuning

_WRITE, _VERIFY, _ADVANCE = const.WRITE.value, const.VERIFY.value, const.ADVANCE.value
_FINGERPRINT, _FLUSH, _AWAIT_PLAN = const.FINGERPRINT.value, const.FLUSH.value, const.AWAIT_PLAN.value
_NO_KV, _NO_DIGESTS, _ALL_OWNED = KVArgs(0, 0, 0, 0, 0), DigestArgs(0, 0, 0, 0, 0), UnownedArgs(0, 0, 0, 0)
# A workspace starts at the capacities, or at these if they are smaller, and doubles when a batch needs more.
_FIRST_REQUESTS, _FIRST_TOKENS = 4096, 32768
_KNOWN_STEPS = 64

_INT64 = 1  # in an `Indices` address


class _KernelCall(NamedTuple):
    kernel: launch.Launcher
    programs: int
    arguments: tuple[Any, ...]


class _BatchArgs(NamedTuple):
    """What most launches for one batch are given."""

    requests: RequestArgs
    table: TableArgs
    tokens: TokenArgs
    space: Workspace


class _Planned(NamedTuple):
    """A batch whose plan and records are written, and which is yet to be checked."""

    batch: _BatchArgs
    tasks: int
    new_tokens: int
    kv: KVTable | None
    unowned: UnownedArgs


class TritonBackend:
    def __init__(self, pool: CanaryState) -> None:
        self._pool, self._device = pool, pool.hot.device
        self._tuning = tuning = current_tuning()
        self._constants: ConstantTable | None = None
        self._make_tables()
        width = next(width for width in tuning.kv_widths if width >= self._kv.widest) if self._kv else None
        self._kv_slots = kv_slots(tuning, width)
        self._captured = False
        wanted = variants(
            tuning,
            width,
            poison=pool.poison,
            constants=bool(pool.constants),
            unowned=pool.check_unowned,
            long_rows=pool.samples_states,
            opaque=pool.opaque is not None,
        )
        self._launch = dict(zip(wanted, launch.load(list(wanted.values()), self._device), strict=True))
        self._stream = launch.stream_getter(self._device)
        on_gpu = self._device.type == "cuda"
        self._processors = torch.cuda.get_device_properties(self._device).multi_processor_count if on_gpu else 1

        requests = pool.capacities.per_forward_write_req_capacity
        self._log = HostLog(requests, self._device)
        self.has_findings = self._log.is_flagged
        self._counters = allocate_words((len(Counters._fields),), self._device)
        self._recent = torch.zeros(len(Counters._fields), dtype=torch.int64, device="cpu", pin_memory=on_gpu)
        self._tickets = allocate_words((self._log.buckets,), self._device)
        tallies = const.KINDS.value * const.WRITER_GROUPS.value
        self._tallies = allocate_words((tallies, const.TALLY_WORDS.value), self._device)
        self._budget = BudgetArgs(pool.verify_budget, int(pool.rotate), pool.audit_budget)
        reserved = 0 if pool.reserved is None else len(pool.reserved)
        due = min(reserved, max(pool.audit_budget, RESERVED_SLOTS))
        self._unowned = UnownedArgs(indices(pool.reserved), reserved, due, 0) if pool.check_unowned else None
        self._args = PoolArgs(
            hot=pool.hot.data_ptr(),
            cold=pool.cold.data_ptr(),
            num_slots=len(pool.hot),
            tracked=int(pool.track_allocations),
            counters=self._counters.data_ptr(),
            tallies=self._tallies.data_ptr(),
            tickets=self._tickets.data_ptr(),
            mailbox=self._log.mailbox_address,
            log=self._log.rows_address,
            buckets=self._log.buckets,
        )
        self._workspaces: list[Workspace] = []
        self._idle_watch_lists: list[WatchList] = []
        self._watch_periods: dict[int, int] = {}  # by the number of tokens
        self._retired: list[Workspace | WatchList] = []  # a captured graph, or a launch under way, may still use them
        self._grow_workspace(0, 0, 0)

    def __reduce__(self) -> NoReturn:
        raise TypeError("kv-canary: a canary on the Triton backend holds addresses, and cannot be pickled or copied")

    def run(self, jobs: Sequence[Job], advance: bool) -> None:
        self._follow_moves()
        if advance and self._pool.audits_constants:
            self._check_constants(CONSTANT_PIECES)
        # Working the arguments out costs as much as the launches, and an engine's decode steps repeat theirs.
        key = (advance, *[(job.batch._layout(), job.write, job.verify, job.early) for job in jobs])
        if (launches := self._known_steps.get(key)) is None:
            if len(self._known_steps) >= _KNOWN_STEPS:
                self._known_steps.clear()
            launches = self._known_steps[key] = self._step(jobs, advance)
        stream = self._stream()
        for kernel, programs, arguments in launches:
            kernel(programs, stream, *arguments)

    def _step(self, jobs: Sequence[Job], advance: bool) -> list[_KernelCall]:
        """Every batch's records are written before any batch is verified."""
        launches: list[_KernelCall] = []
        planned: list[_Planned] = []
        for number, job in enumerate(jobs):
            addressing, digests = addressing_of(job.batch), digest_args(job.batch)
            requests = request_args(job.batch, addressing, job.batch.input_ids.numel(), self._pool.padding_row)
            table, of_states = table_args(addressing, self._args.num_slots), isinstance(job.batch, StateBatch)
            if of_states and job.verify:
                launches += self._verify_states(requests, table, digests)
                if not (job.write or advance):
                    continue
            batch = _BatchArgs(requests, table, token_args(job.batch), self._workspace(len(planned), requests))
            verify = job.verify and not of_states
            tasks = self._tasks(job, verify, ends_the_step=advance and number == len(jobs) - 1)
            new = requests.num_tokens if job.write else 0
            sampled = SAMPLED if of_states else 0

            is_short = any(0 < new <= requests.size <= block for block, _ in self._tuning.short_blocks)
            launches.append(self._begin(batch, digests, sampled, writes=is_short))
            if is_short or not new:
                tasks |= _AWAIT_PLAN
            else:
                launches.append(self._write(batch, digests, sampled))

            if requests.pinned_lens and requests.size:
                launches += self._follow_pins(batch, writes=new > 0, trusting=advance)
                if verify:
                    # The pinned positions are verified as a batch of their own, whose digests were just recalled.
                    space = self._workspace(len(planned) + 1, requests)
                    pinned = batch._replace(requests=requests._replace(pinned_part=1), space=space)
                    recalled = _NO_DIGESTS._replace(given=batch.space.recalled_pins | _INT64)
                    launches.append(self._begin(pinned, recalled, sampled=0, writes=False))
                    planned.append(_Planned(pinned, _VERIFY | _AWAIT_PLAN, 0, self._kv, _ALL_OWNED))

            unowned = _ALL_OWNED
            if verify and self._unowned is not None:
                tail = 0 if table.ring or table.page_size > MAX_TAIL_PAGE else table.page_size - 1
                unowned, tasks = self._unowned._replace(tail=tail), tasks | _FLUSH
            planned.append(_Planned(batch, tasks, new, self._sample if of_states else self._kv, unowned))
        for each in planned:
            launches += self._checks(each)
        return launches

    def _tasks(self, job: Job, verify: bool, ends_the_step: bool) -> int:
        tasks = _VERIFY if verify else 0
        if job.write:
            tasks |= _WRITE if job.early else _WRITE | _FINGERPRINT
        if ends_the_step:
            tasks |= _ADVANCE | _FLUSH if self._pool.audits_constants else _ADVANCE
        return tasks

    def _verify_states(self, requests: RequestArgs, table: TableArgs, digests: DigestArgs) -> Iterator[_KernelCall]:
        if requests.size:
            sample, is_whole = self._sample.args if self._sample else _NO_KV, int(self._sample is self._kv)
            arguments = (requests, table.entries, digests, self._args, sample, is_whole)
            yield _KernelCall(self._launch["states"], -(-requests.size // self._kv_slots), arguments)

    def _begin(self, batch: _BatchArgs, digests: DigestArgs, sampled: int, writes: bool) -> _KernelCall:
        requests, space = batch.requests, batch.space
        blocks = [block for block, _ in (self._tuning.short_blocks if writes else self._tuning.plan_blocks)]
        block = next((block for block in blocks if requests.size <= block), blocks[-1])
        extras = (requests.read_from, requests.pinned_lens, requests.list_bounds, requests.cumulative, digests.depth)
        kernel = self._launch[begin_name(block, plain=not any(extras), writes=writes)]
        arguments = (requests, batch.table, batch.tokens, space.plan, space.work, self._args, digests, sampled)
        return _KernelCall(kernel, -(-requests.size // block) or 1, arguments)

    def _write(self, batch: _BatchArgs, digests: DigestArgs, sampled: int) -> _KernelCall:
        programs = self._grid(batch.requests.num_tokens, self._tuning.write_tile, self._tuning.write_programs)
        arguments = (batch.requests, batch.tokens, batch.space.plan, batch.space.work, self._args, digests, sampled)
        return _KernelCall(self._launch["write"], programs, arguments)

    def _follow_pins(self, batch: _BatchArgs, writes: bool, trusting: bool) -> Iterator[_KernelCall]:
        requests, space, tuning = batch.requests, batch.space, self._tuning
        pins = PinArgs(self._pool.pins.made_like(self._pool.hot).data_ptr(), space.recalled_pins, space.passed_on_pins)
        arguments = (requests, batch.table, batch.tokens, space.plan, space.work, self._args, pins, int(trusting))
        yield _KernelCall(self._launch["recall_pins"], -(-requests.size // tuning.slow_tile), arguments)
        if writes:
            programs = -(-requests.num_tokens // tuning.slots_tile)
            yield _KernelCall(self._launch["remember_pins"], programs, (requests, space.plan, space.work, pins))

    def _checks(self, planned: _Planned) -> Iterator[_KernelCall]:
        (requests, table, tokens, space), tasks, new, kv, unowned = planned
        pool, tuning = self._args, self._tuning
        # The host knows no lengths, so grids are sized for the most entries that the batch's shape allows a request.
        longest = 0
        if tasks & _VERIFY:
            longest = min(requests.longest, requests.reach + (requests.columns if requests.pinned_lens else 0))
        if kv is not None:
            old = min(requests.size * longest, self._budget.audit) + unowned.due + requests.size * unowned.tail
            programs = self._grid(old, self._kv_slots, tuning.audit_programs)
            if tasks & _FINGERPRINT:
                programs += -(-new // self._kv_slots)
            if programs:
                tasks &= ~_AWAIT_PLAN
                kernel = self._launch["fingerprint" if kv is self._kv else "fingerprint_states"]
                arguments = (requests, table, space.plan, space.work, pool, kv.args, self._budget, unowned, tasks)
                yield _KernelCall(kernel, programs, arguments)
        request_programs = -(-requests.size // tuning.slow_tile)
        token_programs = self._grid(new, tuning.slow_tile, tuning.verify_programs)
        helpers = 1 + request_programs + token_programs
        # If the helpers are few, the tiles leave room for them, so that the whole grid is resident at once.
        # If they are many, the tiles take all of the room: helpers soon end, and give theirs up.
        resident = min(tuning.verify_programs * self._processors, tuning.max_programs)
        room = resident - helpers if 4 * helpers <= resident else resident
        tile_programs = min(requests.size * -(-longest // tuning.verify_tile), room)
        shared = (requests, table, tokens, space.plan, space.work, pool, self._budget, tasks)
        yield _KernelCall(self._launch["verify"], helpers + tile_programs, (*shared, request_programs, token_programs))

    def watch_states(self, batch: StateBatch) -> WatchList:
        self._follow_moves()
        tokens = batch.input_ids.numel()
        watched = self._idle_watch_lists.pop() if self._idle_watch_lists else None
        if watched is None or watched.tokens < tokens:
            if watched is not None:
                self._retired.append(watched)
            watched = WatchList(max(2 * tokens, 1), self._device)
        if (period := self._watch_periods.get(tokens)) is None:
            period = self._watch_periods[tokens] = self._pool.watch_period(tokens)
        self._launch["choose_watched"](1, self._stream(), self._args, token_args(batch), tokens, period, watched.args)
        self._sum_watched(watched, watched.args.sums_before)
        return watched

    def check_watched(self, watched: WatchList) -> None:
        self._sum_watched(watched, watched.args.sums_after)
        self._launch["judge_watched"](1, self._stream(), self._args, watched.args)
        # A graph keeps its own list, since it may be replayed while another step is open.
        is_in_a_graph = self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        if is_in_a_graph:
            self._retired.append(watched)
        else:
            self._idle_watch_lists.append(watched)

    def _sum_watched(self, watched: WatchList, sums: int) -> None:
        assert self._kv is not None
        parts = self._kv.parts
        programs = self._grid(watched.tokens * parts.num_families, self._kv_slots, self._tuning.audit_programs)
        self._launch["sum_watched"](programs, self._stream(), parts, watched.args, sums)

    def mark(self, slots: torch.Tensor, mark: Mark) -> None:
        if not (size := slots.numel()):
            return
        if mark is Mark.FREE and self._pool.poison:
            self._poison("poison", slots)
        self._over_slots("mark", indices(slots), size, int(mark))
        self._flush(Reason.DOUBLE_FREE if mark is Mark.FREE else Reason.DOUBLE_ALLOCATION)

    def poison_untouched(self, slots: torch.Tensor) -> None:
        self._poison("poison_untouched", slots)

    def retake_shares(self, slots: torch.Tensor) -> None:
        self._follow_moves()
        opaque, shares = self._pool.opaque, self._shares
        assert opaque is not None
        assert shares is not None
        if size := slots.numel():
            programs = self._grid(size * opaque.page_size, self._kv_slots, self._tuning.audit_programs)
            arguments = (shares.args, indices(slots), size, opaque.page_size, opaque.sums.data_ptr())
            self._launch["retake_shares"](programs, self._stream(), self._args, *arguments)

    def save(self, slots: torch.Tensor) -> torch.Tensor:
        saved = allocate_words((len(slots), RECORD_WORDS), self._device)
        if len(slots):
            self._over_slots("save", indices(slots), len(slots), saved.data_ptr())
            self._flush()
        return saved

    def restore(self, slots: torch.Tensor, saved: torch.Tensor, check_bytes: bool) -> None:
        if len(slots):
            self._over_slots("restore", indices(slots), len(slots), saved.data_ptr(), int(check_bytes))
            self._audit(indices(slots), len(slots))
            self._flush(Reason.WRITE_TO_FREE)

    def sweep(self, slots: torch.Tensor | None = None, whole_states: bool = False) -> None:
        if slots is None:
            reserved = 0 if self._pool.reserved is None else const.RESERVED_SLOTS.value
            self._audit(0, self._args.num_slots, reserved, whole_states)
            self._check_constants()
        elif size := slots.numel():
            self._audit(indices(slots), size, const.OUTSIDE_SLOTS.value, whole_states)
        self._flush()

    def remember_constants(self) -> None:
        self._follow_moves()
        self._check_constants(remember=True)

    def find_leaks(self) -> None:
        self._over_slots("leaks", 0, self._args.num_slots)
        self._flush(Reason.LEAK)

    def news(self) -> News:
        if self._captured:  # a replay runs no Python, so this is the first chance to look
            self._follow_moves()
        return self._log.news()

    def counters(self) -> Counters:
        self._wait()
        return Counters(*self._counters.tolist())

    def recent_counters(self) -> Counters:
        self._recent.copy_(self._counters, non_blocking=True)
        return Counters(*self._recent.tolist())

    def reset(self, counters: Counters) -> None:
        self._counters.copy_(torch.tensor(counters, device="cpu"))
        self._tickets.zero_()
        self._tallies.fill_(const.NEVER.value)[:, const.TALLY_COUNT.value] = 0
        self._wait()
        self._log.clear()
        self._recent.zero_()

    def _wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def _grid(self, size: int, tile: int, per_processor: int) -> int:
        return min(-(-size // tile), per_processor * self._processors, self._tuning.max_programs)

    def _workspace(self, number: int, batch: RequestArgs) -> Workspace:
        requests, tokens = batch.size, batch.num_tokens
        if number < len(self._workspaces):
            space = self._workspaces[number]
            if requests <= space.requests and tokens <= space.tokens:
                return space
            self._retired.append(space)
            requests, tokens = max(requests, space.requests), max(tokens, space.tokens)
        return self._grow_workspace(number, requests, tokens)

    def _grow_workspace(self, number: int, requests: int, tokens: int) -> Workspace:
        capacities = self._pool.capacities
        requests = min(max(2 * requests, _FIRST_REQUESTS), capacities.per_forward_write_req_capacity)
        tokens = min(max(2 * tokens, _FIRST_TOKENS), capacities.per_forward_write_entry_capacity)
        self._workspaces[number : number + 1] = [Workspace(requests, tokens, self._tuning.verify_tile, self._device)]
        return self._workspaces[number]

    def _over_slots(self, kernel: str, slots: int, size: int, *arguments: Any) -> None:
        self._launch[kernel](-(-size // self._tuning.slots_tile), self._stream(), self._args, slots, size, *arguments)

    def _audit(self, slots: int, size: int, other_kinds: int = 0, whole_states: bool = False) -> None:
        self._follow_moves()
        if self._kv is None or self._sample is None:
            return
        audit, stream, pool = self._launch["audit_slots"], self._stream(), self._args
        programs = self._grid(size, self._kv_slots, self._tuning.audit_programs)
        whole, sampled = const.WHOLE_SLOTS.value | other_kinds, const.SAMPLED_SLOTS.value
        if self._sample is self._kv:
            audit(programs, stream, pool, self._kv.args, slots, size, whole | sampled, 0)
            return
        non_finite = None
        if whole_states and self._pool.check_finite:
            non_finite, parts = allocate_words((size,), self._device).zero_(), self._kv.parts
            searchers = self._grid(size * parts.num_families, self._kv_slots, self._tuning.audit_programs)
            self._launch["search_states"](searchers, stream, pool, parts, slots, size, non_finite.data_ptr())
        audit(programs, stream, pool, self._kv.args, slots, size, whole, 0)
        audit(programs, stream, pool, self._sample.args, slots, size, sampled, indices(non_finite))

    def _poison(self, kernel: str, slots: torch.Tensor) -> None:
        self._follow_moves()
        if self._kv is not None and (size := slots.numel()):
            programs = -(-size // self._kv_slots)
            self._launch[kernel](programs, self._stream(), self._args, self._kv.args, indices(slots), size)

    def _check_constants(self, budget: int | None = None, remember: bool = False) -> None:
        if self._constants is not None and (count := self._constants.args.num_pieces):
            due = min(budget or count, count)
            programs = -(-due // self._tuning.constant_pieces)
            self._launch["constants"](programs, self._stream(), self._args, self._constants.args, due, int(remember))

    def _make_tables(self) -> None:
        pool = self._pool
        self._known_steps: dict[tuple[Any, ...], list[_KernelCall]] = {}
        self._kv = self._sample = KVTable(pool, self._tuning) if pool.kv else None
        if pool.samples_states:
            self._sample = KVTable(pool, self._tuning, sampled=True)
        self._shares = KVTable(pool, self._tuning, first_view=pool.opaque.first_view) if pool.opaque else None
        if pool.constants:
            self._constants = ConstantTable(pool.constants, self._device, self._constants)
        self._address_tables = [table for table in (self._kv, self._constants) if table is not None]

    def _follow_moves(self) -> None:
        """Follows tensors whose storage has moved. A captured graph cannot, since it holds the old addresses."""
        for table in self._address_tables:
            if not self._captured and self._device.type == "cuda":
                self._captured = torch.cuda.is_current_stream_capturing()
            if not table.is_current():
                if self._captured:
                    raise RuntimeError(
                        "kv-canary: the KV has moved under a captured graph; build a new canary and graph"
                    )
                self._wait()  # launches may still read the old tables
                return self._make_tables()

    def _flush(self, state_reason: int = 0) -> None:
        self._launch["flush"](const.KINDS.value, self._stream(), self._args, int(state_reason))
