"""The protocol that lets the harness drive any engine, the workloads it is driven with, and the verdict."""

from ._coverage import SITUATIONS, Coverage
from ._driver import EngineCrash, EngineDriver, Patience, diagnosis_of, run_workload
from ._model import ToyModel, continuation
from ._protocol import Checker, Engine
from ._stacks import engine_frames, is_engines, place, stack_lines, stack_of
from ._stream import ToyStream
from ._trace import current
from ._traffic import MAX_SIZE, Cancel, Event, Launch, Request, Step, Submit, Traffic
from ._workloads import Sizing, Workload

__all__ = [
    "Cancel",
    "Checker",
    "Coverage",
    "Engine",
    "EngineCrash",
    "Launch",
    "Request",
    "Sizing",
    "Step",
    "Submit",
    "ToyModel",
    "ToyStream",
    "Workload",
    "run_workload",
]
