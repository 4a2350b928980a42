"""Saved cases: versioned JSON files."""

import hashlib
import json
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from kvcanary import validation
from kvcanary.engine import Workload
from kvcanary.simulator import Simulation

from .._engines.configured import SglangWorkload, VllmWorkload
from .._forward.batch_case import BatchCase
from .._forward.batches import Lengths
from .._forward.capacity_configs import CapacityConfig, InvalidCapacityConfig
from .._forward.faults import FaultCase
from .._forward.invalid_batches import InvalidBatch
from .._forward.kv_layouts import KVLayout
from .._forward.lifetimes import LifetimeCase
from .._forward.limits import LogCase, LongCase, PlanCase, TokenCase, WindowCase
from .._forward.ranges import RangeCase
from .._forward.states import StateCase
from .._forward.steps import StepCase
from .._forward.wide import WideCase
from .._kernels.case import KernelCase
from .._transport.model import PoolConfig
from .._transport.pools import InvalidPoolConfig, PoolCase
from .codec import decode, encode, shown

FORMAT, VERSION = "kvcanary-case", 1
MAX_FILE_BYTES = 16 << 20

_KEYS = ("format", "version", "property", "case")
# Each type of case, and the properties that take it. Files hold both names, so neither may change.
CASE_TYPES: dict[type, tuple[str, ...]] = {
    StepCase: ("healthy steps", "garbage indices"),
    BatchCase: ("healthy steps",),
    FaultCase: ("planted faults",),
    WideCase: ("wide batches",),
    LongCase: ("long batches",),
    PlanCase: ("large plans",),
    TokenCase: ("token tables",),
    WindowCase: ("window lists",),
    LogCase: ("violation log",),
    LifetimeCase: ("slot lifetimes",),
    KVLayout: ("kv layouts",),
    Lengths: ("plans",),
    CapacityConfig: ("capacities",),
    InvalidCapacityConfig: ("capacity errors",),
    InvalidBatch: ("batch errors",),
    Simulation: ("healthy engines", "faulty engines"),
    PoolCase: ("transport pools",),
    InvalidPoolConfig: ("pool errors",),
    PoolConfig: (),
    RangeCase: (),
    StateCase: (),
    KernelCase: ("attention", "kv writes"),
    Workload: ("workloads",),
    VllmWorkload: ("vllm workloads",),
    SglangWorkload: ("sglang workloads",),
}


def dumps(case: Any, property_name: str | None = None) -> str:
    if type(case) not in CASE_TYPES:
        raise ValueError(f"case must come from one of kvcanary's strategies, got {type(case).__name__}")
    document = {"format": FORMAT, "version": VERSION, "property": property_name, "case": encode(case)}
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def decode_case(encoded: Any) -> Any:
    return decode(encoded, list(CASE_TYPES), "case")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for name, value in pairs:
        if name in members:
            raise ValueError(f"the key {shown(name)} appears twice")
        members[name] = value
    return members


def loads(data: bytes) -> tuple[Any, str | None]:
    """The case, and the property that it was saved for. JSON's reader detects UTF-8, a BOM, UTF-16 and UTF-32."""
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
    try:
        document = json.loads(data, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"it is not valid JSON: {error}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'it is not a saved case: "format" must be "{FORMAT}"')
    if (version := decode(document.get("version"), [int], "version")) != VERSION:
        advice = "; upgrade kvcanary" if version > VERSION else ""
        raise ValueError(f"it has format version {shown(version)}, and this kvcanary reads version {VERSION}{advice}")
    for key in sorted(document.keys() - _KEYS):
        raise ValueError(f"it has the unknown key {shown(key)}; a saved case has {', '.join(_KEYS)}")
    case, name = decode_case(document.get("case")), document.get("property")
    if name is not None and name not in (names := list(CASE_TYPES[type(case)])):
        raise ValueError(f"property must be null or one of {names} for this case, got {shown(name)}")
    return case, name


def read(path: str | os.PathLike[str]) -> tuple[Any, str | None]:
    try:
        with Path(path).open("rb") as file:
            return loads(file.read(MAX_FILE_BYTES + 1))
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise validation.error(f"cannot read {os.fspath(path)!r}: {cause}") from None


def load_case(path: str | os.PathLike[str]) -> Any:
    """Read the case saved at `path`. A file that is not one raises ValueError."""
    return read(path)[0]


def save_case(case: Any, path: str | os.PathLike[str]) -> None:
    """Write `case`, from any strategy, to `path` as versioned JSON. One that would not load raises ValueError."""
    try:
        loads(data := dumps(case).encode())
    except (TypeError, ValueError) as error:
        raise validation.error(f"cannot save this case: {error}") from None
    Path(path).write_bytes(data)


def save_finding(folder: Path, case: Any, property_name: str | None) -> Path:
    """Under a name made from its content, so that workers cannot overwrite each other's."""
    data = dumps(case, property_name).encode()
    stem = (property_name or "case").replace(" ", "-")
    path = folder / f"{stem}-{hashlib.sha256(data).hexdigest()[:10]}.json"
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder) as draft:  # so that a full disk or a kill leaves no half of a file
        Path(draft, "case").write_bytes(data)
        Path(draft, "case").replace(path)
    return path
