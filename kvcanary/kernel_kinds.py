"""The kinds of kernel that users can check. The command line reads this, so it imports no torch and no harness."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KernelKind:
    option: str  # of `kvcanary fuzz` and `kvcanary replay`
    description: str
    property_name: str  # saved findings hold it, so it may not change
    module: str  # its function `suite` sets a campaign up


_PACKAGE = "kvcanary.strategies._kernels"

ATTENTION = KernelKind("--attention", "an attention kernel", "attention", f"{_PACKAGE}.attention.space")
KV_WRITE = KernelKind("--kv-write", "a kernel that stores K and V", "kv writes", f"{_PACKAGE}.kv_write.space")
KV_COPY = KernelKind("--kv-copy", "a kernel that copies pages", "kv copies", f"{_PACKAGE}.kv_copy.space")
STATE = KernelKind("--state", "a kernel that updates recurrent state", "state updates", f"{_PACKAGE}.state.space")

KERNEL_KINDS = (ATTENTION, KV_WRITE, KV_COPY, STATE)
