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
