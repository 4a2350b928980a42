"""Launches the kernels. A step is begin, write and fingerprint where needed, and verify: no copy, event or wait."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple, NoReturn

import torch

from ..addressing import addressing_of
from ..backend import CanaryState, Counters, Job, Mark, News, allocate_words
from ..batch import StateBatch
from ..records import CONSTANT_PIECES, MAX_TAIL_PAGE, RECORD_WORDS, RESERVED_SLOTS, SAMPLED, WHOLE_ROW_BYTES
from ..violations import Reason
from . import const, launch
from .arguments import (
    BudgetArgs,
    DigestArgs,
    KVArgs,
    PlanArgs,
    PoolArgs,
    RequestArgs,
    TableArgs,
    TokenArgs,
    UnownedArgs,
    WorkArgs,
    digest_args,
    indices,
    request_args,
    table_args,
    token_args,
)
from .begin import begin_kernel
from .constant_tensors import ConstantTable, constants_kernel
from .fingerprint import audit_slots_kernel, fingerprint_kernel, poison_untouched_kernel
from .host_log import HostLog
from .kv_table import KVTable
from .launch import Variant
from .lifetimes import flush_kernel, leaks_kernel, mark_kernel, poison_kernel, restore_kernel, save_kernel
from .states import states_kernel
from .tuning import Tuning, current_tuning
from .verify import verify_kernel
from .write import write_kernel

_WRITE, _VERIFY, _ADVANCE = const.WRITE.value, const.VERIFY.value, const.ADVANCE.value
_FINGERPRINT, _FLUSH, _AWAIT_PLAN = const.FINGERPRINT.value, const.FLUSH.value, const.AWAIT_PLAN.value
_NO_KV, _NO_DIGESTS, _ALL_OWNED = KVArgs(0, 0, 0, 0, 0), DigestArgs(0, 0, 0, 0, 0), UnownedArgs(0, 0, 0, 0)
# A workspace starts at the capacities, or at these if they are smaller, and doubles when a batch needs more.
_FIRST_REQUESTS, _FIRST_TOKENS = 4096, 32768
_KNOWN_STEPS = 64

_Launch = tuple[launch.Launcher, int, tuple[Any, ...]]  # with its number of programs, and its arguments


def variants(
    tuning: Tuning,
    kv_width: int | None,
    poison: bool = True,
    constants: bool = True,
    unowned: bool = True,
    long_rows: bool = True,
) -> dict[str, Variant]:
    """Every kernel that a canary can launch. `kv_width` is one of `tuning.kv_widths`, or None with no KV."""
    found = {
        "write": write_kernel.variant(
            TILE=tuning.write_tile, CARRY_BLOCK=tuning.carry_block, OVERLAP=tuning.overlap, num_warps=tuning.write_warps
        ),
        "verify": verify_kernel.variant(
            TILE=tuning.verify_tile,
            SLOW_TILE=tuning.slow_tile,
            FAN=tuning.search_fan,
            OVERLAP=tuning.overlap,
            num_warps=tuning.verify_warps,
            max_registers=tuning.verify_registers,
        ),
        "mark": mark_kernel.variant(TILE=tuning.slots_tile),
        "save": save_kernel.variant(TILE=tuning.slots_tile),
        "restore": restore_kernel.variant(TILE=tuning.slots_tile),
        "leaks": leaks_kernel.variant(TILE=tuning.slots_tile),
        "flush": flush_kernel.variant(),
    }
    # A batch has too few states to fill the GPU, so a program reads a long one with several times the threads.
    long_rows &= kv_width is not None
    split = tuning.state_split if long_rows else 1
    of_states = {"SLOTS": _kv_slots(tuning, kv_width), "WIDTH": kv_width or 0, "SPLIT": split}
    of_states |= {"BATCH": tuning.state_batch if long_rows else 2, "num_warps": tuning.kv_warps * split}
    found["states"] = states_kernel.variant(OVERLAP=tuning.overlap, **of_states)
    if long_rows:
        found["fingerprint_states"] = fingerprint_kernel.variant(OVERLAP=tuning.overlap, UNOWNED=False, **of_states)
    if constants:
        found["constants"] = constants_kernel.variant(PIECES=tuning.constant_pieces)
    for writes, blocks in ((False, tuning.plan_blocks), (True, tuning.short_blocks)):
        for (block, warps), plain in product(blocks, (True, False)):
            found[_begin_name(block, plain, writes)] = begin_kernel.variant(
                BLOCK=block, PLAIN=plain, WRITES=writes, OVERLAP=tuning.overlap, num_warps=warps
            )
    if kv_width is not None:
        shape = {"SLOTS": _kv_slots(tuning, kv_width), "WIDTH": kv_width, "num_warps": tuning.kv_warps}
        found["fingerprint"] = fingerprint_kernel.variant(
            max_registers=tuning.kv_registers,
            OVERLAP=tuning.overlap,
            BATCH=tuning.kv_batch,
            UNOWNED=unowned,
            SPLIT=1,
            **shape,
        )
        found["audit_slots"] = audit_slots_kernel.variant(BATCH=tuning.kv_batch, **shape)
        if poison:
            found["poison"] = poison_kernel.variant(**shape)
            found["poison_untouched"] = poison_untouched_kernel.variant(**shape)
    return found


def all_variants() -> list[Variant]:
    """Those of every canary under the current tuning."""
    tuning = current_tuning()
    widths = (*tuning.kv_widths, None)
    every = [variants(tuning, width, unowned=on, long_rows=False) for width in widths for on in (False, True)]
    every.append(variants(tuning, tuning.kv_widths[-1]))
    return list(dict.fromkeys(each for found in every for each in found.values()))


def _begin_name(block: int, plain: bool, writes: bool) -> str:
    return f"begin_{block}" + "_any" * (not plain) + "_and_write" * writes


def _kv_slots(tuning: Tuning, kv_width: int | None) -> int:
    return max(1, tuning.kv_tile_words // kv_width) if kv_width else tuning.slow_tile


class _Workspace:
    """One batch's plans and scratch. The plan and the write fill all of it that is read."""

    def __init__(self, requests: int, tokens: int, tile: int, device: torch.device) -> None:
        self.requests, self.tokens = requests, tokens
        rows = requests + 1
        blocked_rows = rows + -rows % const.REQUEST_BLOCK.value
        sizes = [rows] * 4 + [1, blocked_rows * const.REQUEST_WORDS.value, tokens * const.TOKEN_WORDS.value]
        self._buffers = [allocate_words((size,), device) for size in sizes]
        addresses = [buffer.data_ptr() for buffer in self._buffers]
        self.plan = PlanArgs._make([*addresses[:4], tile.bit_length() - 1])
        self.work = WorkArgs._make([*addresses[4:], tokens])


class _Planned(NamedTuple):
    """A batch whose plan and records are written, and which is yet to be checked."""

    requests: RequestArgs
    table: TableArgs
    tokens: TokenArgs
    space: _Workspace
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
        self._kv_slots = _kv_slots(tuning, width)
        self._captured = False
        wanted = variants(
            tuning, width, pool.poison, bool(pool.constants), pool.check_unowned, self._sample is not self._kv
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
        self._workspaces: list[_Workspace] = []
        self._outgrown: list[_Workspace] = []  # a captured graph may still use them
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
            launches = self._known_steps[key] = list(self._step(jobs, advance))
        stream = self._stream()
        for kernel, programs, arguments in launches:
            kernel(programs, stream, *arguments)

    def _step(self, jobs: Sequence[Job], advance: bool) -> Iterator[_Launch]:
        """Every batch's records are written before any batch is verified."""
        pool, tuning = self._args, self._tuning
        planned: list[_Planned] = []
        for number, (batch, write, verify, early, _) in enumerate(jobs):
            addressing, digests, of_states = addressing_of(batch), digest_args(batch), isinstance(batch, StateBatch)
            requests = request_args(batch, addressing, batch.input_ids.numel(), self._pool.padding_row)
            table, tokens = table_args(addressing, pool.num_slots), token_args(batch)
            kv = self._sample if of_states else self._kv
            if of_states and verify:
                if programs := -(-requests.size // self._kv_slots):
                    sample = (kv.args if kv else _NO_KV, int(kv is self._kv))
                    yield self._launch["states"], programs, (requests, table.entries, digests, pool, *sample)
                if not (write or advance):
                    continue
                verify = False
            tasks = write * _WRITE | verify * _VERIFY | (write and not early) * _FINGERPRINT
            if advance and number == len(jobs) - 1:
                tasks |= _ADVANCE | self._pool.audits_constants * _FLUSH
            if verify and requests.pinned_lens:
                pinned, space = requests._replace(pinned_part=1), self._workspace(len(planned), requests)
                yield self._begin(pinned, table, tokens, space, _NO_DIGESTS, 0, False)
                planned.append(_Planned(pinned, table, tokens, space, _VERIFY | _AWAIT_PLAN, 0, kv, _ALL_OWNED))
            space = self._workspace(len(planned), requests)
            new, sampled = requests.num_tokens * write, SAMPLED * of_states
            is_short = any(0 < new <= requests.size <= block for block, _ in tuning.short_blocks)
            yield self._begin(requests, table, tokens, space, digests, sampled, is_short)
            if is_short or not new:
                tasks |= _AWAIT_PLAN
            else:
                arguments = (requests, tokens, space.plan, space.work, pool, digests, sampled)
                yield self._launch["write"], self._grid(new, tuning.write_tile, tuning.write_programs), arguments
            unowned = _ALL_OWNED
            if verify and self._unowned is not None:
                tail = 0 if table.ring or table.page_size > MAX_TAIL_PAGE else table.page_size - 1
                unowned, tasks = UnownedArgs(*self._unowned[:3], tail), tasks | _FLUSH
            planned.append(_Planned(requests, table, tokens, space, tasks, new, kv, unowned))
        for each in planned:
            yield from self._checks(each)

    def _begin(
        self,
        requests: RequestArgs,
        table: TableArgs,
        tokens: TokenArgs,
        space: _Workspace,
        digests: DigestArgs,
        sampled: int,
        writes: bool,
    ) -> _Launch:
        blocks = [block for block, _ in (self._tuning.short_blocks if writes else self._tuning.plan_blocks)]
        block = next((block for block in blocks if requests.size <= block), blocks[-1])
        more = (
            requests.read_from or requests.pinned_lens or requests.list_bounds or requests.cumulative or digests.depth
        )
        arguments = (requests, table, tokens, space.plan, space.work, self._args, digests, sampled)
        return self._launch[_begin_name(block, not more, writes)], -(-requests.size // block) or 1, arguments

    def _checks(self, planned: _Planned) -> Iterator[_Launch]:
        requests, table, tokens, space, tasks, new, kv, unowned = planned
        pool, tuning = self._args, self._tuning
        # The host knows no lengths, so grids are sized for the most that the batch's shape allows.
        longest = min(requests.longest, requests.reach + requests.columns * bool(requests.pinned_lens))
        longest *= bool(tasks & _VERIFY)
        if kv is not None:
            old = min(requests.size * longest, self._budget.audit) + unowned.due + requests.size * unowned.tail
            programs = self._grid(old, self._kv_slots, tuning.audit_programs)
            if programs := programs + -(-new // self._kv_slots) * bool(tasks & _FINGERPRINT):
                tasks &= ~_AWAIT_PLAN
                kernel = self._launch["fingerprint" if kv is self._kv else "fingerprint_states"]
                yield (
                    kernel,
                    programs,
                    (requests, table, space.plan, space.work, pool, kv.args, self._budget, unowned, tasks),
                )
        request_programs = -(-requests.size // tuning.slow_tile)
        token_programs = self._grid(new, tuning.slow_tile, tuning.verify_programs)
        helpers = 1 + request_programs + token_programs
        # A few helpers are left room, so that the whole grid is resident at once. Many soon end and make room.
        resident = min(tuning.verify_programs * self._processors, tuning.max_programs)
        room = resident - helpers if 4 * helpers <= resident else resident
        tile_programs = min(requests.size * -(-longest // tuning.verify_tile), room)
        arguments = (requests, table, tokens, space.plan, space.work, pool, self._budget, tasks)
        yield self._launch["verify"], helpers + tile_programs, (*arguments, request_programs, token_programs)

    def mark(self, slots: torch.Tensor, mark: Mark) -> None:
        if not (size := slots.numel()):
            return
        if mark is Mark.FREE and self._pool.poison:
            self._poison("poison", slots)
        self._over_slots("mark", indices(slots), size, int(mark))
        self._flush(Reason.DOUBLE_FREE if mark is Mark.FREE else Reason.DOUBLE_ALLOCATION)

    def poison_untouched(self, slots: torch.Tensor) -> None:
        self._poison("poison_untouched", slots)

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

    def sweep(self, slots: torch.Tensor | None = None) -> None:
        if slots is None:
            self._audit(0, self._args.num_slots, 0 if self._pool.reserved is None else const.RESERVED_SLOTS.value)
            self._check_constants()
        elif size := slots.numel():
            self._audit(indices(slots), size, const.OUTSIDE_SLOTS.value)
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

    def _workspace(self, number: int, batch: RequestArgs) -> _Workspace:
        requests, tokens = batch.size, batch.num_tokens
        if number < len(self._workspaces):
            space = self._workspaces[number]
            if requests <= space.requests and tokens <= space.tokens:
                return space
            self._outgrown.append(space)
            requests, tokens = max(requests, space.requests), max(tokens, space.tokens)
        return self._grow_workspace(number, requests, tokens)

    def _grow_workspace(self, number: int, requests: int, tokens: int) -> _Workspace:
        capacities = self._pool.capacities
        requests = min(max(2 * requests, _FIRST_REQUESTS), capacities.per_forward_write_req_capacity)
        tokens = min(max(2 * tokens, _FIRST_TOKENS), capacities.per_forward_write_entry_capacity)
        self._workspaces[number : number + 1] = [_Workspace(requests, tokens, self._tuning.verify_tile, self._device)]
        return self._workspaces[number]

    def _over_slots(self, kernel: str, slots: int, size: int, *arguments: Any) -> None:
        self._launch[kernel](-(-size // self._tuning.slots_tile), self._stream(), self._args, slots, size, *arguments)

    def _audit(self, slots: int, size: int, also: int = 0) -> None:
        self._follow_moves()
        if self._kv is None or self._sample is None:
            return
        whole, sampled = const.WHOLE_SLOTS.value | also, const.SAMPLED_SLOTS.value
        tables = {self._kv: whole | sampled} if self._sample is self._kv else {self._kv: whole, self._sample: sampled}
        programs = self._grid(size, self._kv_slots, self._tuning.audit_programs)
        for table, kinds in tables.items():
            self._launch["audit_slots"](programs, self._stream(), self._args, table.args, slots, size, kinds)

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
        pool, ahead = self._pool, max(self._tuning.kv_batch, self._tuning.state_batch * self._tuning.state_split)
        self._known_steps: dict[tuple[Any, ...], list[_Launch]] = {}
        self._kv = self._sample = KVTable(pool, ahead) if pool.kv else None
        if any(view.row_bytes > WHOLE_ROW_BYTES for view in pool.kv):
            self._sample = KVTable(pool, ahead, sampled=True)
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
