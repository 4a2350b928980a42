"""A small engine whose faults are switches, and which knows without the canary when attention read something wrong."""

from ._config import Lifetimes, SimulatorConfig
from ._engine import Action, Event, Inject, SimulatedEngine, Simulation, Transfer
from ._faults import COMMON_FAULTS, FAULTS
from ._matrix import Row, run_row, select
from ._model import SLOT_BYTES
from ._outcome import Outcome, Run, simulate, simulate_unchecked

__all__ = ["Action", "Inject", "Outcome", "SimulatedEngine", "Simulation", "SimulatorConfig", "Transfer", "simulate"]
