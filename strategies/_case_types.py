"""Types of case register themselves. This imports those that no public name does, so that `load_case` knows them."""

from ._engines import configured  # noqa: F401
from ._selftest import lifetimes, limits, recomputation, version_1  # noqa: F401
