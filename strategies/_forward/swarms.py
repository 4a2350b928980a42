"""The old name of `random_step`."""

from .._selftest.random_steps import random_step as swarm  # noqa: F401
