"""What no step can beat: one launch that follows each length to the table and on to the records, and checks nothing."""

import pytest
import torch
from shapes import SHAPES, Workbench
from timing import captured, device_times, microseconds

triton = pytest.importorskip("triton", reason="Triton is not available on this platform")
tl = triton.language

pytestmark = pytest.mark.gpu
_TILE = 1024


@triton.jit
def _read(rows, lengths, table, row_stride, records, sums, TILE: tl.constexpr):
    request, tile = tl.program_id(0), tl.program_id(1)
    position = tile * TILE + tl.arange(0, TILE)
    inside = position < tl.load(lengths + request)
    slot = tl.load(table + tl.load(rows + request) * row_stride + position, inside, other=0)
    words = tl.load(records + slot[:, None] * 2 + tl.arange(0, 2)[None, :], inside[:, None], other=0)
    tl.store(sums + request * tl.num_programs(1) + tile, tl.sum(words))


@pytest.mark.parametrize("name", ["256x4096+1", "1x5120+1"])
def test_only_the_reads(name, measure, kvcanary_device):
    bench = Workbench(shape := SHAPES[name], kvcanary_device)
    rows, lengths, table = bench.batch.req_pool_indices, bench.batch.prefix_lens, bench.slot_table
    records = torch.randint(1 << 20, (bench.num_slots, 2), device=kvcanary_device)
    sums = records.new_zeros((len(rows), shape.prefix_lens[0] // _TILE))
    replay = captured(lambda: _read[sums.shape](rows, lengths, table, table.stride(0), records, sums, _TILE))
    samples = device_times(replay)
    assert sums.sum() == records[table[1:, : shape.prefix_lens[0]]].sum()
    measure(samples, empty_graph_us=microseconds(device_times(captured(sums[0, :1].zero_))))
