"""What the kernels must do past the limits of a batch that can be laid out. Plain arithmetic is the judge."""

from contextlib import nullcontext
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch

from kvcanary import Batch, Canary, CanaryLaunchCapacities, Reason, reference
from kvcanary.backend import Counters, allocate_words
from kvcanary.reference import VerifyPlan, WritePlan
from kvcanary.splitmix import GOLDEN, signed

from ..._forward.memory import placed, vast
from ..limits import LogCase, LongCase, PlanCase, TokenCase, WindowCase
from .by_hand import run_start
from .differential import CPU, Discrepancy, MemoryWatch
from .tunings import LARGE_TILE, tuning_for


def _require(what: str, expected: object, found: object) -> None:
    if found != expected:
        raise Discrepancy(f"{what} should be {str(expected)[:400]}, and the kernels give {str(found)[:400]}")


def _require_each(what: str, expected: list[int], found: torch.Tensor) -> None:
    for index, pair in enumerate(zip(expected, found.tolist(), strict=True)):
        if pair[0] != pair[1]:
            _require(f"{what} {index}", *pair)


def _reads(rows: torch.Tensor, prefix_len: int, table: torch.Tensor) -> Batch:
    """Requests with no new tokens and no digests, on the table's device."""
    rows, prefix, extend = (placed(x, table.device) for x in (rows, rows * 0 + prefix_len, rows * 0))
    tokens: dict[str, Any] = {"input_ids": rows[:0], "out_cache_loc": rows[:0]}
    return Batch(req_pool_indices=rows, prefix_lens=prefix, extend_seq_lens=extend, req_to_token=table, **tokens)


def _canary(device: torch.device, verify: int, requests: int, tokens: int, **options: object) -> Canary:
    capacities = CanaryLaunchCapacities(
        per_forward_verify_capacity=verify,
        per_forward_write_req_capacity=requests,
        per_forward_write_entry_capacity=tokens,
    )
    return Canary(capacities=capacities, device=device, mode="log", **{"backend": "triton"} | options)  # type: ignore[arg-type]


def check_long(case: LongCase, device: torch.device) -> None:
    from kvcanary.kernels.tuning import tuned

    length, total, watch = case.prefix_len, case.requests * case.prefix_len, MemoryWatch()
    start = run_start(case.step, total)
    position = (start + case.offset - 1) % length
    rows = [row for row in range(case.requests) if (row * length + position - start) % total < case.budget]
    slots, kv = torch.arange(length), torch.arange(length, dtype=torch.int32)[:, None]
    writer = _canary(CPU, 1, 1, length, num_slots=length, kv=[kv], backend="reference")
    fill: dict[str, Any] = {"input_ids": slots, "out_cache_loc": slots, "extend_seq_lens": torch.tensor([length])}
    writer.write(replace(_reads(slots[:1], 0, slots[None]), **fill))
    if case.audit:
        kv[position] += 1
    else:
        writer.free(slots[position, None])

    options = {"on_overflow": "skip", "kv_audit_bytes": 4 * case.budget} if case.audit else {"kv_audit_bytes": 0}
    wide = replace(tuning_for(device), plan_blocks=((LARGE_TILE, 4),), slow_tile=LARGE_TILE, kv_tile_words=LARGE_TILE)
    with watch.during(), tuned(wide) if device.type == "cpu" else nullcontext():
        canary = _canary(device, case.budget, case.requests, 1, num_slots=length, kv=[placed(kv, device)], **options)
        canary._pool.hot.copy_(writer._pool.hot)
        canary._pool.cold.copy_(writer._pool.cold)
        assert canary._backend is not None
        canary._backend.reset(Counters(steps=case.step))
        canary.verify(_reads(torch.arange(case.requests), length, placed(slots, device).expand(case.requests, -1)))
        report = canary.report()
    expected = [(Reason.KV_CHANGED if case.audit else Reason.FREED, row, position, 1) for row in rows]
    _require("the violations", expected, [(v.reason, v.row, v.position, v.count) for v in report.violations])
    verified, audited = (0, case.budget) if case.audit else (case.budget, 0)
    totals = (report.entries_verified, report.entries_skipped, report.entries_audited, report.entries_unaudited)
    _require("the entries checked and not", (verified, total - verified, audited, total - audited), totals)
    watch.check()


def check_log(case: LogCase, device: torch.device) -> None:
    """Of each request's unread violations, the log keeps the first few and the latest."""
    from kvcanary.kernels import const

    first, latest, beat = const.LOG_FIRST.value, const.LOG_LATEST.value, const.HEARTBEAT_STEPS.value
    with (watch := MemoryWatch()).during():
        canary = _canary(device, 1, case.requests + 1, 1, num_slots=2, on_overflow="skip")
        batch = _reads(torch.arange(case.requests + 1), 2, placed(torch.tensor([[0, 1]]), device))
        backend = canary._backend
        assert backend is not None
        step = case.step
        for burst in (0, *case.bursts):
            if not burst:
                backend.reset(Counters(steps=step))
                began, heartbeat = step, 0
            steps, step = list(range(step, step + burst)), step + burst
            for _ in steps:
                canary.verify(batch)
            backend.recent_counters()  # which may lag by a call
            counters, news = backend.counters(), backend.news()
            _require("the recent counters", counters, backend.recent_counters())
            found = counters.violations_found
            kept = steps[:first] + steps[first:][-latest:]
            expected = [(row, each) for row in range(1, case.requests + 1) for each in kept]
            _require("the log's rows and steps", expected, sorted((v.row or 0, v.step) for v in news.violations))
            heartbeat = max([heartbeat, *(each + 1 for each in steps if each % beat == 0)])
            counts = ((step - began) * case.requests, step - began, heartbeat)
            _require("the violations, overflows and heartbeat", counts, (found, news.overflow_steps, news.heartbeat))
            _require("a second look at the log", [], list(backend.news().violations))
    watch.check()


def check_large_plan(case: PlanCase, device: torch.device) -> None:
    from kvcanary import kernels

    values = torch.tensor([(x.row, x.prefix_len, x.extend_len, x.count) for x in case.rows], dtype=torch.int64).view(
        -1, 4
    )
    columns = values[:, :3].repeat_interleave(values[:, 3], 0).T
    options = {
        name: getattr(case, name) for name in ("num_tokens", "page_size", "sliding_window", "ring", "padding_row")
    }
    plans = []
    with (watch := MemoryWatch()).during():
        for launch, where in (
            (reference.launch_plan_offsets_kernel, CPU),
            (kernels.launch_plan_offsets_kernel, device),
        ):
            rows, prefix, extend = (placed(column.contiguous(), where) for column in columns)
            offsets = [allocate_words((len(rows) + 1,), where) for _ in range(4)]
            launch(
                req_pool_indices=rows,
                prefix_lens=prefix,
                extend_seq_lens=extend,
                req_to_token=torch.zeros((case.HEIGHT, 1), dtype=torch.int32, device=where),
                verify_plan=VerifyPlan(*offsets[:2]),
                write_plan=WritePlan(*offsets[2:]),
                tile=1 << case.tile_shift,
                **options,
            )
            plans.append(torch.stack(offsets, 1).cpu())
    for index in (plans[0] != plans[1]).any(1).nonzero()[:1, 0].tolist():
        _require(f"request {index}'s entry, tile and token offsets and row", *(plan[index].tolist() for plan in plans))
    watch.check()


def check_tokens(case: TokenCase, device: torch.device) -> None:
    """A position that the table does not hold is -1, and what lies past the batch is left alone."""
    from kvcanary.kernels.token_table import reader

    dtype, size, untouched = torch.int32 if case.int32 else torch.int64, len(case.requests), -7
    lengths, new, known = zip(*case.requests, strict=True)
    tokens = (torch.arange(size * case.width).view(size, -1) * signed(GOLDEN)).to(dtype)
    wanted = [
        ids[position] if 0 <= position < min(held, case.width) else -1
        for ids, (length, count, held) in zip(tokens.flip(0).tolist(), case.requests, strict=True)
        for position in range(length - count, length)
    ]
    wanted = (wanted + [untouched] * case.room)[: max(0, len(wanted) + case.room)]
    rows = [case.first_row + row for row in reversed(range(size))]
    with (watch := MemoryWatch()).during():
        table = vast((case.first_row + size, max(case.width, case.row_stride)), dtype, device)[:, : case.width]
        table[case.first_row :] = tokens.to(device)
        given = ([0] * case.first_row + [*known[::-1]], [0, *accumulate(new)], lengths, rows)
        *inputs, listed = (placed(torch.tensor(each, dtype=dtype), device) for each in given)
        kept, found = (placed(torch.full((count,), untouched), device) for count in (size, len(wanted)))
        reader(table, inputs[0], inputs[1], inputs[2], kept, found)(listed)
    _require("the rows that are kept", rows, kept.tolist())
    _require_each("expected token", wanted, found)
    watch.check()


def check_windows(case: WindowCase, device: torch.device) -> None:
    """Impossible lengths give an empty list, an impossible row or entry gives -1, and the rest is left alone."""
    from kvcanary.kernels.window_list import lister

    dtype, mapped, untouched = torch.int32 if case.int32 else torch.int64, 61, -7
    entries = torch.arange(case.height * case.width).view(case.height, -1) * 5 % (mapped + 2) - 1
    mapping = (torch.arange(mapped) * signed(GOLDEN)).to(dtype)
    slot_of, held, lists = dict(enumerate(mapping.tolist())), entries.tolist(), []
    for row, prefix, new in case.requests:
        sound = prefix >= 0 and 0 <= new <= case.width - prefix
        positions = range(max(0, prefix - case.reach), prefix + new) if sound else ()
        own = held[row] if 0 <= row < case.height else [-1] * case.width
        lists.append([slot_of.get(own[position], -1) for position in positions])
    wanted = [slot for each in lists for slot in each]
    wanted = (wanted + [untouched] * case.room)[: max(0, len(wanted) + case.room)]
    rows, prefixes, news = zip(*case.requests, strict=True)
    with (watch := MemoryWatch()).during():
        table = vast((case.first_row + case.height, max(case.width, case.row_stride)), dtype, device)[:, : case.width]
        table[case.first_row :] = entries.to(device)
        given = ([row if row < 0 else row + case.first_row for row in rows], prefixes, news)
        inputs = [placed(torch.tensor(each, dtype=dtype), device) for each in given]
        bounds, found = (placed(torch.full((count,), untouched), device) for count in (len(rows) + 1, len(wanted)))
        lister(table, mapping := placed(mapping, device), case.reach, bounds, found)(*inputs)
    _require("the lists' bounds", [untouched, *accumulate(map(len, lists))], bounds.tolist())
    _require_each("slot", wanted, found)
    watch.check()
