"""The protocol that lets the harness drive any engine, the workloads it is driven with, and the verdict."""

from ._driver import Driver, EngineCrash, Patience, run_workload
from ._protocol import Checker, Engine
from ._workloads import MAX_SIZE, Cancel, Request, Sizing, Step, Submit, Workload

__all__ = [
    "Cancel",
    "Checker",
    "Engine",
    "EngineCrash",
    "Request",
    "Sizing",
    "Step",
    "Submit",
    "Workload",
    "run_workload",
]
