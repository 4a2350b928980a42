"""The two ways of saying no: a feature that cannot be checked, and internals that are not the expected ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

_TESTED = "5.17.0 to 5.27.1"


def unsupported(feature: str, advice: str) -> ValueError:
    return ValueError(f"kv-canary: cannot check {feature}; {advice}")


def mismatch(detail: object) -> ValueError:
    return ValueError(
        f"kv-canary: the internals of transformers {version('transformers')} are not the ones that this integration "
        f"reads (it supports {_TESTED}): {detail}"
    )


@contextmanager
def expecting_internals() -> Iterator[None]:
    """Turn a missing module, attribute or key of the engine into a refusal."""
    try:
        yield
    except (ImportError, AttributeError, KeyError) as error:
        raise mismatch(repr(error)) from error
