"""The suite runs on kvcanary's own pytest plugin, which `kvcanary = true` in pyproject.toml turns on."""

import importlib.util

import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers

pytest_plugins = ["pytester"]


@pytest.fixture(scope="session", autouse=True)
def _seeded_examples_do_not_depend_on_imports():
    """Hypothesis mixes in constants from the modules loaded so far, which under xdist differ from run to run."""
    with pytest.MonkeyPatch.context() as patch:
        if settings.default.derandomize and hasattr(providers, "_get_local_constants"):
            patch.setattr(providers, "_get_local_constants", providers.Constants)
        yield


@pytest.fixture(params=["reference", "triton"])
def backend(request):
    if request.param == "triton" and importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not available on this platform")
    return request.param
