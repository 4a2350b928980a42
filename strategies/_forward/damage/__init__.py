"""Every kind of damage to one step. Faults of a whole engine are the simulator's.

A kind is one function in one of these modules, under `@damage`. It gets a `Victim`, spoils something, and returns who
is to blame. The fuzzer plans and draws whatever is registered.
"""

from . import forms, garbage, kv, lengths, opaque, prefixes, states, tokens  # noqa: F401  They register their kinds.
