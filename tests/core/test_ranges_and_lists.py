"""Batches as kernels get them, ranges, carried digests and early steps, with the right answers spelled out."""

import pytest
import torch
from toy import tokens_of

from kvcanary import Batch, Reason, prefix_digest


def paged(toy, *requests, flat=None, **changes):
    """Each request is (prefix length, extend length). Request i owns pages 4i to 4i + 3, of two slots each."""
    ends = torch.tensor([0, *(new for _, new in requests)]).cumsum(0).tolist()
    places = [(row, p) for row, (old, new) in enumerate(requests) for p in range(old, old + new)]
    arguments = {
        "page_size": 2,
        "query_start_loc": toy.ints(*ends).int(),
        "seq_lens": toy.ints(*map(sum, requests)).int(),
        "slot_mapping": toy.ints(*(8 * row + p for row, p in places)),
        "input_ids": toy.ints(*(100 * row + p for row, p in places)),
        "prefix_digests": toy.ints(*(prefix_digest(tokens_of(row, old)) for row, (old, _) in enumerate(requests))),
    }
    if flat is None:
        table = torch.arange(16, device=toy.device).view(4, 4)
        return Batch.from_block_table(**arguments | {"block_table": table} | changes)
    bounds = torch.tensor([0, *map(len, flat)]).cumsum(0).tolist()
    lists = {"kv_indices": toy.ints(*(page for each in flat for page in each)), "kv_indptr": toy.ints(*bounds)}
    return Batch.from_kv_indices(**arguments | lists | changes)


def step(toy, batch, **options):
    with toy.canary.step(batch, **options):
        pass


def details(toy):
    return [(v.reason, v.row, v.expected, v.found) for v in toy.canary.report().violations]


def test_request_i_is_row_i_and_an_empty_one_is_padding(toy):
    toy = toy(padding_row=0)  # which is about req_pool_indices, and such a batch has none
    step(toy, paged(toy, (0, 3), (0, 0), (0, 5)))
    toy.canary.free(toy.ints(9), page_size=2)
    step(toy, paged(toy, (3, 1), (0, 0), (5, 1)))
    assert toy.found() == [(Reason.FREED, 2, 2, 18)]
    assert (toy.canary.report().tokens_written, toy.canary.report().entries_verified) == (10, 8)


def test_the_constructors_copy_nothing_and_speak_their_own_names(toy):
    toy = toy()
    table = toy.table[:, :4]
    assert paged(toy, (0, 1), block_table=table).req_to_token is table
    for changes, text in [
        ({"block_table": table[0]}, "block_table must be 2-D"),
        ({"slot_mapping": toy.ints(0, 1)}, "slot_mapping length must be 1, got 2"),
        ({"query_start_loc": toy.ints(0)}, "query_start_loc length must be 2, got 1"),
        ({"seq_lens": None}, "seq_lens must be a Tensor"),
        ({"prefix_lens": toy.ints(0)}, "prefix_lens and extend_seq_lens must be None"),
        ({"read_from": toy.ints(0, 0)}, "read_from length must be 1, got 2"),
        ({"ring_size": 4}, "ring_size needs ring=True"),
        ({"flat": [[0]], "kv_indices": table}, "kv_indices must be 1-D"),
        ({"flat": [[0]], "kv_indptr": toy.ints(0)}, "kv_indptr length must be 2, got 1"),
        ({"flat": [[0]], "ring": True, "ring_size": 2}, "cannot be a ring"),
        ({"carried_digests": table.long()}, "carried_digests must be 3-D"),
    ]:
        with pytest.raises(ValueError, match=text):
            paged(toy, (0, 1), **changes)


@pytest.mark.parametrize(
    ("ranges", "read"),
    [
        ({"read_from": 4}, [4, 5, 6]),
        ({"read_from": 7}, []),
        ({"read_from": 3, "sliding_window": 3}, [5, 6]),
        ({"read_from": 6, "sliding_window": 3}, [6]),
        ({"pinned_lens": 2, "sliding_window": 3}, [0, 1, 5, 6]),
        ({"pinned_lens": 5, "sliding_window": 3}, [0, 1, 2, 3, 4, 5, 6]),
        ({"pinned_lens": 9, "read_from": 7}, [0, 1, 2, 3, 4, 5, 6]),
    ],
)
def test_exactly_the_positions_in_range_are_read(toy, ranges, read):
    toy = toy()
    toy.step((0, 0, 7))
    toy.canary.free(toy.table[0])
    toy.step(
        (0, 7, 0), **{name: toy.ints(value) if name != "sliding_window" else value for name, value in ranges.items()}
    )
    report = toy.canary.report()
    assert [v.position + i for v in report.violations for i in range(v.count)] == read
    assert report.entries_verified == len(read)


@pytest.mark.parametrize(("first", "found"), [(9, []), (8, [(Reason.MISPLACED, 0, 8, 2)])])
def test_a_ring_with_sinks_that_is_larger_than_its_window(toy, first, found):
    """Two positions are pinned, and six wrap. Two drafts were rejected, which overwrote positions 7 and 8."""
    toy = toy()
    ring = {"ring": True, "ring_size": 6, "pinned_lens": toy.ints(2)}
    columns = [p if p < 2 else 2 + (p - 2) % 6 for p in range(15)]
    toy.step((0, 0, 8), **ring)
    toy.step((0, 8, 7), out_cache_loc=toy.ints(-1, *columns[9:]), **ring)
    toy.step((0, 13, 0), read_from=toy.ints(first), **ring)
    assert toy.found() == found


def test_a_ring_that_its_row_cannot_hold_does_not_wrap(toy):
    toy = toy()
    toy.step((0, 9, 0), ring=True, ring_size=6, pinned_lens=toy.ints(3))
    assert details(toy) == [(Reason.BAD_LENGTH, 0, 8, 9)] * 2


@pytest.mark.parametrize(
    ("second", "changes", "found"),
    [
        ([4, 5, 6, 7], {}, []),
        ([6, 7], {"sliding_window": 3}, []),
        ([4, 6, 7], {"sliding_window": 3, "pinned_lens": (0, 1)}, []),
        ([4, 5, 6], {}, [(Reason.BAD_LIST, 1, 4, 3)]),
        ([4, 5, 6, 7], {"sliding_window": 3}, [(Reason.BAD_LIST, 1, 2, 4)]),
        ([4, 5, 6], {"kv_indptr": (0, 1, 5)}, [(Reason.BAD_LIST, 1, 4, 3)]),
        ([5, 4, 6, 7], {}, [(Reason.MISPLACED, 1, 0, 2)]),
    ],
)
def test_the_list_that_the_kernel_reads_is_checked(toy, second, changes, found):
    toy = toy()
    step(toy, paged(toy, (0, 1), (0, 6), flat=[[0], [4, 5, 6]]))
    changes = {name: toy.ints(*value) if isinstance(value, tuple) else value for name, value in changes.items()}
    step(toy, paged(toy, (1, 1), (6, 1), flat=[[0], second], **changes))
    assert details(toy) == found


def test_a_bad_length_is_not_blamed_on_the_list(toy):
    toy = toy()
    listed = {"req_to_token": toy.ints(0, 1, 2), "kv_indptr": toy.ints(0, 3)}
    toy.step((0, 0, 0), extend_seq_lens=toy.ints(-1), **listed)
    assert toy.found() == [(Reason.BAD_LENGTH, 0, 0, None)]


def test_digests_are_carried_on_the_device_through_a_rollback(toy):
    toy = toy()
    carried = {
        "carried_digests": torch.zeros((3, 4, 2), dtype=torch.int64, device=toy.device),
        "carried_rows": toy.ints(2, 0),
    }
    toy.step((0, 0, 6), (1, 0, 6), **carried)
    assert carried["carried_digests"][0, 1].tolist() == [6, prefix_digest(tokens_of(1, 6))]
    toy.step((0, 4, 1), (1, 2, 1), prefix_digests=None, **carried)  # the second goes back further than is kept
    report = toy.canary.report()
    assert (report.violations, report.digests_checked, report.identity_unchecked) == ((), 1, 1)
    toy.table[0] = toy.table[1]  # a wholly foreign prefix, which only a digest can see
    toy.step((0, 5, 0), (1, 3, 0), prefix_digests=None, **carried)
    assert toy.found() == [(Reason.WRONG_PREFIX, 0, 4, 12)]


def test_no_digest_is_carried_through_a_tree(toy):
    toy = toy()
    carried = {"carried_digests": torch.zeros((1, 4, 2), dtype=torch.int64, device=toy.device)}
    toy.step((0, 0, 4), salt="an earlier request", **carried)
    toy.step((0, 0, 4), parents=toy.ints(-1, 0, 1, 1), **carried)
    toy.step((0, 3, 0), prefix_digests=None, **carried)
    assert (toy.found(), toy.canary.report().identity_unchecked) == ([], 1)


def test_an_early_step_reads_only_the_write_slots_after_the_forward(toy):
    toy = toy(layers=1)
    toy.step((0, 0, 3))
    batch = toy.batch((0, 3, 2), req_to_token=toy.table.clone())
    with toy.canary.step(batch, early=True):
        for tensor in (batch.req_to_token, batch.prefix_lens, batch.input_ids):
            tensor.fill_(7)
        toy.kv[0][3], toy.kv[0][4] = 5, torch.nan
    assert toy.found() == [(Reason.NON_FINITE, None, None, 4)]
    toy.kv[0][3] = 6
    toy.step((0, 5, 0))
    assert toy.found()[1:] == [(Reason.KV_CHANGED, 0, 3, 3)]


def test_foreign_kv_is_adopted_in_one_call_and_checked_from_then_on(toy):
    toy = toy(layers=1)
    toy.step((1, 0, 2), salt="tenant")
    toy.canary.adopt(toy.ints(4, 5, 6, 7), tokens_of(1, 7), salt="tenant", start=2, page_size=2)
    toy.step((1, 7, 1), salt="tenant")
    toy.canary.assert_clean()
    toy.kv[0][[12, 16]] += 1
    toy.canary.sweep(toy.ints(5, -1), page_size=2)
    assert toy.found() == []
    toy.canary.sweep(toy.ints(6, 16), page_size=2)
    assert toy.found() == [(Reason.KV_CHANGED, None, None, 12), (Reason.BAD_SLOT, None, None, 32)]
    with pytest.raises(ValueError, match="slots length must be >= 7, got 2"):
        toy.canary.adopt(toy.ints(0, 1), range(7))


def test_a_violation_names_its_request_and_statistics_need_no_wait(toy):
    toy = toy(request_id_of=lambda violation: f"r{violation.row}")
    toy.step((2, 1, 1))
    (violation,) = toy.canary.report().violations
    assert "in step 0, request 'r2', row 2, position 0" in str(violation)
    toy.canary.statistics()
    toy.canary.wait()
    assert (toy.canary.statistics()["steps"], toy.canary.statistics()["violations_found"]) == (1, 1)


@pytest.mark.parametrize("starts", [(5, 1), (1, 1), (-1, 1)])
def test_a_query_start_loc_that_does_not_begin_at_0(toy, starts):
    toy = toy()
    step(toy, paged(toy, (0, 1), (0, 2), query_start_loc=toy.ints(*starts, 3)))
    assert details(toy) == [(Reason.BAD_START, 0, 0, starts[0])]


@pytest.mark.parametrize("first_chunk", [1, 2, 5])
@pytest.mark.parametrize("form", ["table", "ring", "list"])
@pytest.mark.parametrize("sinks_of", [0, 1])
def test_another_requests_pinned_positions_are_found(toy, form, first_chunk, sinks_of):
    """Two positions are pinned, and the window is 3. Request 1 at last reads the pinned page of `sinks_of`."""
    toy = toy()

    def run(prefix, extend, sinks_of=1):
        pages = [[0, 1, 2, 3], [4 * sinks_of, 5, 6, 7]]
        ranges = {"sliding_window": 3, "pinned_lens": toy.ints(2, 2)}
        if form == "list":
            first, end = max(1, (prefix - 2) // 2), -(-(prefix + extend) // 2)
            ranges["flat"] = [each[:1] + each[first:end] for each in pages]
        else:
            ranges["block_table"] = toy.ints(*pages[0], *pages[1]).view(2, 4)
        if form == "ring":
            ranges |= {"ring": True, "ring_size": 6}
        step(toy, paged(toy, (prefix, extend), (prefix, extend), **ranges))

    run(0, first_chunk)
    run(first_chunk, 6 - first_chunk)
    run(6, 1)
    run(7, 1, sinks_of)
    assert toy.found() == ([] if sinks_of == 1 else [(Reason.WRONG_PREFIX, 1, 1, 1)])
    assert toy.canary.report().identity_unchecked == 0


def test_pinned_positions_that_were_adopted_go_unchecked_for_one_step(toy):
    toy, ranges = toy(), {"sliding_window": 3}
    for row in (0, 1):
        toy.canary.adopt(toy.table[row], tokens_of(row, 6))
    toy.step((1, 6, 1), pinned_lens=toy.ints(2), **ranges)
    toy.table[1, :2] = toy.table[0, :2]
    toy.step((1, 7, 1), pinned_lens=toy.ints(2), **ranges)
    assert (toy.found(), toy.canary.report().identity_unchecked) == ([(Reason.WRONG_PREFIX, 1, 1, 1)], 1)
