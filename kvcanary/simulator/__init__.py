"""A small engine to inject faults into. It knows without the canary when attention read something wrong."""

from ._config import Lifetimes, SimulatorConfig
from ._engine import Action, Event, Inject, SimulatedEngine, Simulation, Transfer
from ._faults import FAULTS
from ._matrix import MatrixRow, run_row, select
from ._model import SLOT_BYTES
from ._outcome import Outcome, simulate, simulate_unchecked

__all__ = ["Action", "Inject", "Outcome", "SimulatedEngine", "Simulation", "SimulatorConfig", "Transfer", "simulate"]
