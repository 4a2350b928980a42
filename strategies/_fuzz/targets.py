"""Loads the user's code that the command line names."""

import os
import sys
from functools import reduce
from importlib import import_module, invalidate_caches
from typing import Any

from kvcanary import validation


def load_target(spec: str) -> Any:
    """The object that `spec` names as `module:name`. The current folder is importable, and both may have dots.

    Raises ValueError with the cause, whatever went wrong.
    """
    module, _, name = spec.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), *name.split("."))):
        raise validation.error(f"a target is written module:name, such as my_package.my_file:my_name, got {spec!r}")
    if (folder := os.getcwd()) not in sys.path:
        sys.path.insert(0, folder)
    invalidate_caches()
    try:
        return reduce(getattr, name.split("."), import_module(module))
    except (Exception, SystemExit) as error:
        raise validation.error(f"cannot load {spec!r}: {type(error).__name__}: {error}") from None
