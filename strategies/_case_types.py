"""Imports each module whose types of case register themselves, so that `load_case` knows them all."""

from ._engines import configured  # noqa: F401
from ._selftest import lifetimes, limits, recomputation, version_1  # noqa: F401
