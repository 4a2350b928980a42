"""Batches that break one rule, with the exact message that they must raise."""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import torch
from hypothesis import strategies as st

from kvcanary import Batch, Canary, validation

from .._fields import Checked
from .._saved.registry import read_from_version_1, saved_as
from .batch_case import BatchCase
from .batch_fields import RequestCase
from .batches import batches

_PER_REQUEST = ("prefix_lens", "extend_seq_lens", "prefix_digests")
_PER_TOKEN = ("out_cache_loc", "positions", "expected_tokens", "parents")
_FOLLOWERS = (*_PER_REQUEST, "req_to_token", "input_ids", *_PER_TOKEN)
_TENSORS = ("req_pool_indices", *_FOLLOWERS)

Defect = Literal["rank", "length", "device", "dtype", "list", "strided", "zero", "float", "capacity"]
# The arguments that each defect applies to.
DEFECTS: dict[Defect, tuple[str, ...]] = {
    "rank": _TENSORS,
    "length": _PER_REQUEST + _PER_TOKEN,
    "device": _FOLLOWERS,
    "dtype": _TENSORS,
    "list": _TENSORS,
    "strided": _TENSORS,
    "zero": ("page_size", "sliding_window"),
    "float": ("page_size", "sliding_window"),
    "capacity": ("req_pool_indices", "input_ids"),
}


@saved_as("batch errors")
@dataclass(frozen=True)
class InvalidBatch(Checked):
    """`valid`, with `defect` done to the argument `name`.

    The defects are "rank", "length", "device", "dtype", "list", "strided", "zero", "float" and "capacity". A wrong
    length is one too few, or with `too_long` one too many.
    """

    valid: BatchCase
    defect: Defect
    name: str
    too_long: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        validation.choice("name", self.name, DEFECTS[self.defect])
        self._roomy()  # must be within the limits too

    @property
    def message(self) -> str:
        """The text of the ValueError that `run` must raise on the CPU."""
        return self.message_on("cpu")

    def message_on(self, device: torch.device | str) -> str:
        """The text of the ValueError that `run` must raise on `device`."""
        return "kv-canary: " + self._broken(torch.device(device))[1]

    def arguments(self, device: torch.device | str = "cpu") -> dict[str, Any]:
        """The keywords of `Batch`, on `device`. With the defect "capacity" they are valid, and the step is refused."""
        return self._broken(torch.device(device))[0]

    def run(self, device: torch.device | str = "cpu", **options: Any) -> None:
        """Build the batch on `device`, and take a step with it. `options` are those of `Canary`."""
        batch = Batch(**self.arguments(device))
        tensors = self._roomy().build(device)
        capacities = tensors._canary_arguments()["capacities"]
        if self.defect == "capacity":
            kind = "req" if self.name == "req_pool_indices" else "entry"
            capacities = replace(
                capacities, **{f"per_forward_write_{kind}_capacity": len(getattr(batch, self.name)) - 1}
            )
        with Canary(**tensors._canary_arguments() | {"capacities": capacities} | options).step(batch):
            pass

    def _roomy(self) -> BatchCase:
        """With every optional tensor, each long enough to be strided or over a capacity."""
        extra = RequestCase(prefix_len=2 * self.valid.page_size, parents=(-1,))
        requests = (*self.valid.requests, extra, extra)
        return replace(self.valid, requests=requests, ring=False, positions=True, expected_tokens=True)

    def _broken(self, device: torch.device) -> tuple[dict[str, Any], str]:
        batch, name = self._roomy().build(device).batch, self.name
        arguments = {field.name: getattr(batch, field.name) for field in fields(batch)}
        value = arguments[name]
        match self.defect:
            case "rank":
                value, text = value[None], f"{name} must be {value.ndim}-D, got shape {(1, *value.shape)}"
            case "length":
                wrong = torch.cat([value, value[:1]]) if self.too_long else value[:-1]
                value, text = wrong, f"{name} length must be {len(value)}, got {len(wrong)}"
            case "device":
                value, text = value.to("meta"), f"{name} must be on req_pool_indices's device {value.device}, got meta"
            case "dtype":
                value, text = value.float(), f"{name} must be int32 or int64, got torch.float32"
            case "list":
                value, text = value.tolist(), f"{name} must be a Tensor, got list"
            case "strided":
                value, text = value.repeat_interleave(2, -1)[..., ::2], f"{name} must be contiguous"
            case "zero":
                value, text = 0, f"{name} must be positive, got 0"
            case "float":
                value, text = 1.5, f"{name} must be an integer, got 1.5"
            case "capacity" if name == "input_ids":
                text = f"num_tokens={len(value)} exceeds write_entry_capacity={len(value) - 1}"
            case _:
                text = f"bs={len(value)} exceeds write_req_capacity={len(value) - 1}"
        return arguments | {name: value}, text


@read_from_version_1
@dataclass(frozen=True)
class InvalidBatchV1:
    valid: BatchCase
    defect: Defect
    name: str

    def upgraded(self) -> InvalidBatch:
        return InvalidBatch(self.valid, self.defect, self.name, too_long=self.valid.seed % 2 == 1)


def invalid_batches(*, valid: st.SearchStrategy[BatchCase] | None = None) -> st.SearchStrategy[InvalidBatch]:
    """Each breaks one rule of a batch from `valid`."""
    cases = batches(max_requests=3, max_prefix_len=20, max_extend_len=20) if valid is None else valid

    def with_defect(defect: Defect) -> st.SearchStrategy[InvalidBatch]:
        too_long = st.booleans() if defect == "length" else st.just(False)
        return st.builds(InvalidBatch, cases, st.just(defect), st.sampled_from(DEFECTS[defect]), too_long)

    return st.sampled_from(list(DEFECTS)).flatmap(with_defect)
