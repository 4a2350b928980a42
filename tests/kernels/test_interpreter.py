"""On a CPU, kernels compute what Triton's own interpreter would, to the bit."""

import operator
from itertools import product

import numpy as np
import pytest
import torch

from kvcanary.strategies import BatchCase, FaultCase, KVLayout, LayerCase, RequestCase
from kvcanary.strategies._selftest.oracles.step_checks import check_step

launch = pytest.importorskip("kvcanary.kernels.launch", reason="Triton is not available on this platform")
pytestmark = pytest.mark.skipif(not launch.INTERPRETED, reason="kernels are compiled in this process")

import triton.language as tl  # noqa: E402

from kvcanary.kernels.cpu import interpreter  # noqa: E402
from kvcanary.kernels.cpu.interpreter import language, memory, values  # noqa: E402

DTYPES = (tl.int1, tl.uint8, tl.int32, tl.uint32, tl.int64, tl.uint64)
EDGES = np.array([1, -1, 3, 31, 2**31 - 1, 2**31 + 1, 2**32 + 7, -(2**63) + 5])
NUMBERS = (True, 1, -2, 33, 2**31, 2**40, 2**63 + 1)
OPERATORS = ("add", "sub", "mul", "floordiv", "mod", "and_", "or_", "xor", "lshift", "rshift", "eq", "lt", "ge")
BINARY = {name: lambda tl, x, y, name=name: getattr(operator, name)(x, y) for name in OPERATORS} | {
    "minimum": lambda tl, x, y: tl.minimum(x, y),
    "maximum": lambda tl, x, y: tl.maximum(x, y),
    "where": lambda tl, x, y: tl.where(tl.arange(0, 8) < 3, x, y),
    "cdiv": lambda tl, x, y: tl.cdiv(x, y),
}
UNARY = {
    "invert": lambda tl, x: ~(x > 1) + ~x.to(tl.int32) - (-x.to(tl.int64)),
    "max": lambda tl, x: tl.max(x),
    "min": lambda tl, x: tl.min(tl.reshape(x, [2, 4]), 1),
    "sum": lambda tl, x: tl.sum(tl.reshape(x, [2, 4]), 0),
    "cumsum": lambda tl, x: tl.cumsum(x),
    "gather": lambda tl, x: tl.gather(x, (tl.arange(0, 8) + 3) & 7, 0),
    "split": lambda tl, x: tl.split(tl.join(x, x ^ x))[1],
    "zeros": lambda tl, x: tl.zeros_like(x) | tl.zeros([2, 8], x.dtype) | tl.full([], 1, x.dtype),
    "broadcast": lambda tl, x: tl.broadcast_to(x[:, None], [8, 2]),
    "a method": lambda tl, x: x.reshape([2, 4]).max(1),
    "left to Triton": lambda tl, x: tl.abs(x.to(tl.int32).to(tl.float32) * 0.5).to(tl.int64),
} | {f"to {dtype}": lambda tl, x, dtype=dtype: x.to(dtype) for dtype in DTYPES}


def value(data, dtype):
    kind = values.kind_of(dtype)
    return values.Value(data.astype(kind.numpy), kind)


def outcome(function, *arguments):
    try:
        result = function(*arguments)
    except Exception:
        return "refused"
    return result.dtype.name, result.data.dtype, result.data.tolist()


def assert_alike(function, operands):
    """Twice, since the first call for some types is put to Triton."""
    with values.launching(), np.errstate(all="ignore"):
        for each in operands:
            expected = outcome(values.ask, lambda *tensors: function(tl, *tensors), *each)
            assert [outcome(function, language, *each) for _ in range(2)] == [expected] * 2, each
            assert expected != "refused" or len(each) == 2


@pytest.mark.filterwarnings("ignore:.*shift")
@pytest.mark.parametrize("name", BINARY)
def test_two_operands_of_any_types(name):
    columns, rows = ([value(data, dtype) for dtype in DTYPES] for data in (EDGES[:, None], EDGES))
    scalars = [value(EDGES[5], dtype) for dtype in DTYPES]
    pairs = [*product(columns, rows), *product(scalars, scalars), *product(rows, NUMBERS), *product(NUMBERS, rows)]
    assert_alike(BINARY[name], pairs)


@pytest.mark.parametrize("name", UNARY)
def test_one_operand_of_any_type(name):
    assert_alike(UNARY[name], [(value(EDGES, dtype),) for dtype in DTYPES])


def test_memory():
    def accesses(tl, address):
        words, lane = address.to(tl.pointer_type(tl.int64)), tl.arange(0, 8)
        found = tl.atomic_add(words + lane % 3, lane, lane != 4) * (lane != 4)
        found += tl.atomic_min(words + 3 + lane % 2, 2 - lane) + tl.atomic_xchg(words + 5 + lane * 0, lane)
        tl.store(words + 6 + lane // 2, -1 - lane, lane < 3)
        halves = address.to(tl.pointer_type(tl.uint32))
        return found + tl.atomic_or(words, 64) + tl.load(halves + 15 - lane, lane < 5, other=7) + tl.load(words + 1)

    slow, quick = torch.arange(8) * 5, torch.arange(8) * 5
    with values.launching(), np.errstate(over="ignore"):
        expected = outcome(values.ask, lambda x: accesses(tl, x), value(np.int64(slow.data_ptr()), tl.int64))
        assert outcome(accesses, language, value(np.int64(quick.data_ptr()), tl.int64)) == expected != "refused"
    assert quick.tolist() == slow.tolist()


@pytest.mark.parametrize(("offset", "text"), [(4, "misaligned"), (16, "outside its buffers")])
@pytest.mark.parametrize("shape", [(), (2,)])
def test_an_access_that_a_gpu_might_not_survive_raises(offset, text, shape):
    words, fence = torch.arange(4), memory.Fence()
    fence.add(words.data_ptr() + 16, words.data_ptr() + 24)
    sound, stray = (value(np.full(shape, words.data_ptr() + x)[()], tl.pointer_type(tl.int64)) for x in (24, offset))
    with values.launching(), fence.enforced():
        assert (language.load(sound).data == 3).all()
        language.load(stray, False)
        with pytest.raises(memory.StrayAccess, match=text):
            language.load(stray)


def test_the_kernels_pass_in_the_interpreter_unaided_and_leave_it_as_it_was():
    batch = BatchCase((RequestCase(3, 2, parents=(-1, -1)),))
    case, before = FaultCase("skipped_write", batch, KVLayout((LayerCase("uint8", 1, 3),))), dict(vars(tl.tensor))
    check_step(case, torch.device("cpu"))
    assert dict(vars(tl.tensor)) == before
    with interpreter.unaided():
        check_step(case, torch.device("cpu"))
