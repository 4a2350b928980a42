"""The probes that each kind of case can name, in the order in which they run."""

from typing import Literal, get_args

Probe = Literal["values", "keys", "poison", "far", "reference", "extreme"]  # of attention, and of a write
CopyProbe = Literal["values", "far"]
StateProbe = Literal["neighbours", "slots", "fresh", "chunks", "poison", "far", "extreme"]

PROBES: tuple[Probe, ...] = get_args(Probe)
COPY_PROBES: tuple[CopyProbe, ...] = get_args(CopyProbe)
STATE_PROBES: tuple[StateProbe, ...] = get_args(StateProbe)
