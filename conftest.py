"""The suite runs on kvcanary's own pytest plugin, which `kvcanary = true` in pyproject.toml turns on."""

import importlib.util

import pytest

pytest_plugins = ["pytester"]


@pytest.fixture(params=["reference", "triton"])
def backend(request):
    if request.param == "triton" and importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not available on this platform")
    return request.param
