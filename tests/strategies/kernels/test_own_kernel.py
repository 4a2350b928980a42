from collections import deque, namedtuple
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kvcanary import KVView, reference
from kvcanary.reference import VerifyPlan, WritePlan
from kvcanary.strategies import BatchCase, RequestCase, check_against_reference


def plan_arguments(device):
    batch = BatchCase((RequestCase(3, 2), RequestCase(600, 1))).build(device).batch
    names = ("req_pool_indices", "prefix_lens", "extend_seq_lens", "req_to_token")
    plans = {"verify_plan": VerifyPlan.allocate(2, device), "write_plan": WritePlan.allocate(2, device)}
    return {name: getattr(batch, name) for name in names} | plans | {"num_tokens": 3}


def test_our_own_kernel_passes_with_good_arguments_and_bad(kvcanary_device):
    kernels = pytest.importorskip("kvcanary.kernels", reason="Triton is not available on this platform")
    arguments = plan_arguments(kvcanary_device)
    for changes in ({}, {"tile": 3}):
        check_against_reference(
            kernels.launch_plan_offsets_kernel, reference.launch_plan_offsets_kernel, **arguments | changes
        )
    assert not arguments["verify_plan"].entry_offsets.any()


def test_a_wrong_output_is_named():
    def off_by_one(**arguments):
        reference.launch_plan_offsets_kernel(**arguments)
        arguments["write_plan"].token_offsets[2] += 1

    with pytest.raises(AssertionError, match=r"write_plan.token_offsets\[2\] should be 3, and is 4"):
        check_against_reference(off_by_one, reference.launch_plan_offsets_kernel, **plan_arguments("cpu"))


def refuses(kv, slots):
    raise ValueError("no")


def scribbles(kv, slots):
    kv[0].tensor.as_strided((1,), (1,), 3).fill_(1)
    return reference.fingerprint(kv, slots)


@pytest.mark.parametrize(
    ("kernel", "text"),
    [
        (lambda kv, slots: reference.fingerprint(kv, slots.flip(0)), r"the result\[0\] should be"),
        (lambda kv, slots: reference.fingerprint(kv, slots).int(), "should be .* torch.int64, and is .* torch.int32"),
        (refuses, "the error should be None, and is 'no'"),
        (scribbles, r"changed bytes next to args\[0\]\[0\]"),
    ],
)
def test_any_other_difference_fails(kernel, text):
    with pytest.raises(AssertionError, match=text):
        check_against_reference(kernel, reference.fingerprint, [KVView(torch.randn(4, 4)[:, :3])], torch.tensor([0, 1]))


def fills_with(value):
    def fill(holder, **_):
        holder[0].fill_(value)

    return fill


@pytest.mark.parametrize(
    ("holder", "keywords"),
    [(namedtuple("Buffers", "out")(torch.zeros(2)), {}), ([torch.zeros(2)], {"args": 1, "fill": float("nan")})],
)
def test_no_argument_escapes_the_comparison(holder, keywords):
    check_against_reference(fills_with(1), fills_with(1), holder, **keywords)
    with pytest.raises(AssertionError, match=r"args\[0\]\[0\]\[0\] should be 2.0, and is 1.0"):
        check_against_reference(fills_with(1), fills_with(2), holder, **keywords)
    assert not holder[0].any()


def closing_over(tensor):
    return lambda: tensor


@pytest.mark.parametrize(
    "holder",
    [
        SimpleNamespace(out=torch.zeros(2)),
        SimpleNamespace(layers=[{"k": torch.zeros(2)}]),
        np.zeros(2),
        bytearray(2),
        deque([torch.zeros(2)]),
        {torch.zeros(2)},
        torch.nn.BatchNorm1d(1),
        torch.zeros(2).fill_,
        partial(print, torch.zeros(2)),
        closing_over(torch.zeros(2)),
    ],
    ids=lambda holder: type(holder).__name__,
)
def test_an_argument_that_both_would_share_is_refused(holder):
    with pytest.raises(ValueError, match=f"type {type(holder).__name__} cannot be copied"):
        check_against_reference(print, print, holder)


def test_a_plain_object_may_be_read_but_not_changed():
    config = SimpleNamespace(scale=2.0, dtype=torch.float32, activation=torch.relu, calls=[])
    check_against_reference(lambda x, c: c.activation(x * c.scale), lambda x, c: 2 * x, torch.ones(2), config)
    with pytest.raises(ValueError, match="SimpleNamespace was changed"):
        check_against_reference(lambda x, c: c.calls.append(1), lambda x, c: None, torch.ones(2), config)


def test_results_in_one_reused_buffer_are_still_compared():
    out = torch.zeros(2)
    with pytest.raises(AssertionError, match=r"the result\[0\] should be 2.0, and is 1.0"):
        check_against_reference(lambda: out.fill_(1), lambda: out.fill_(2))


def test_a_call_that_shows_nothing_is_refused():
    out = torch.zeros(2)
    with pytest.raises(ValueError, match="nothing to compare"):
        check_against_reference(lambda value: fills_with(value)([out]), lambda value: None, 1)


def test_overlapping_arguments_still_overlap():
    def forwards(source, target):
        for index, value in enumerate(source):
            target[index] = value

    def all_at_once(source, target):
        target.copy_(source.clone())

    pool = torch.arange(4)
    with pytest.raises(AssertionError, match="should be 1, and is 0"):
        check_against_reference(forwards, all_at_once, pool[:-1], target=pool[1:])


def scales_by(factor):
    def scale(k, v):
        k.mul_(factor)
        v.mul_(factor)
        return k.sum().item(), k.clone()

    return scale


def test_floats_may_have_a_tolerance():
    halves = torch.ones(4, 3)[:, :2].unbind(1)
    check_against_reference(scales_by(2.001), scales_by(2), *halves, rtol=1e-3)
    check_against_reference(scales_by(2.001), scales_by(2), *halves, atol=0.01)
    for tolerance in ({}, {"rtol": 1e-4}):
        with pytest.raises(AssertionError, match=r"the result\[0\] should be 8.0, and is 8.00"):
            check_against_reference(scales_by(2.001), scales_by(2), *halves, **tolerance)
    with pytest.raises(ValueError, match="rtol must be a number that is not negative"):
        check_against_reference(scales_by(2), scales_by(2), *halves, rtol=-1)


def test_a_tolerance_excuses_no_integer_and_no_stray_byte():
    with pytest.raises(AssertionError, match="should be 100, and is 101"):
        check_against_reference(lambda x: x + 1, lambda x: x, torch.tensor([100]), rtol=0.5)
    kv = [KVView(torch.randn(4, 4)[:, :3])]
    with pytest.raises(AssertionError, match="changed bytes next to"):
        check_against_reference(scribbles, reference.fingerprint, kv, torch.tensor([0]), atol=100)


def test_a_kernels_own_atol_reaches_it():
    with pytest.raises(AssertionError, match=r"should be 0.0, and is 0.5"):
        check_against_reference(lambda x, atol: x + atol, lambda x, atol: x, torch.zeros(1), atol=0.5)
