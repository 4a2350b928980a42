"""A small engine whose faults are switches, and which knows without the canary when attention read something wrong."""

from ._config import SimulatorConfig
from ._engine import Action, Inject, SimulatedEngine, Simulation, Transfer
from ._outcome import Outcome, simulate

__all__ = ["Action", "Inject", "Outcome", "SimulatedEngine", "Simulation", "SimulatorConfig", "Transfer", "simulate"]
