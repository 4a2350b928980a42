"""The two ways of saying no: a feature that cannot be checked, and internals that are not the expected ones."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from types import MappingProxyType
from typing import NamedTuple

from .probing import Needs

# The check without which no other can run, and the worker is not guarded.
ESSENTIAL = "each forward's tables, tokens and KV"

# What Python raises when a module, name, key or signature has changed.
MISMATCHES = (ImportError, AttributeError, KeyError, TypeError)


def unsupported(feature: str, advice: str) -> ValueError:
    return ValueError(f"kv-canary: cannot check {feature}; {advice}")


def refuse(features: Mapping[str, object], advice: str = "run without it, or unset KVCANARY") -> None:
    """Raise `unsupported` for the first of these features that is on."""
    for feature, is_on in features.items():
        if is_on:
            raise unsupported(feature, advice)


class Release(NamedTuple):
    """An engine's package, the versions that are tested, how to install it, and what each check needs of it."""

    package: str
    tested: str
    recipe: str
    needs: Needs = MappingProxyType({})

    def installed(self) -> str:
        try:
            return version(self.package)
        except PackageNotFoundError:  # a checkout on sys.path
            return "(unknown version)"

    def name(self) -> str:
        return f"{self.package} {self.installed()}"

    def require(self) -> None:
        if find_spec(self.package) is None:
            message = f"kv-canary: {self.package} is not installed (tested: {self.tested}); {self.recipe}"
            raise ModuleNotFoundError(message, name=self.package)

    @contextmanager
    def expecting_internals(self, kinds: tuple[type[Exception], ...] = MISMATCHES) -> Iterator[None]:
        """Turn errors of these kinds into ImportError if a module that the engine needs is missing, else ValueError."""
        try:
            yield
        except kinds as error:
            if isinstance(error, ModuleNotFoundError) and error.name and error.name.partition(".")[0] != self.package:
                message = f"kv-canary: {self.package} needs the module {error.name}, which is not installed"
                raise ModuleNotFoundError(f"{message}; {self.recipe}", name=error.name) from error
            raise ValueError(
                f"kv-canary: the internals of {self.package} {self.installed()} are not the ones that this integration "
                f"knows (tested: {self.tested}): {error!r}"
            ) from error
