"""What every live engine must do, run on each one that is installed. A test's id names the engine and its release.

vLLM chooses its platform once in a process, so run one engine at a time: `pytest tests/integrations/contract -k vllm`.
Add `-m ''` for all of its tests, or `-m short` for a part that starts the engine once.
"""

from importlib.metadata import version
from importlib.util import find_spec
from pkgutil import resolve_name

import pytest

_DRIVERS = {
    "transformers": "integrations.contract.transformers_driver:TransformersDriver",
    "vllm": "integrations.contract.vllm_driver:VllmDriver",
    "sglang": "integrations.contract.sglang_driver:SglangDriver",
}


def pytest_configure(config):
    config.addinivalue_line("markers", "short: the part of the contract that each older release runs, on one engine")


def _installed():
    for package in filter(find_spec, _DRIVERS):
        marks = [] if package == "transformers" else [pytest.mark.slow]  # the others take seconds to start
        yield pytest.param(package, id=f"{package}-{version(package)}", marks=marks)


@pytest.fixture(scope="session", params=list(_installed()))
def driver(request):
    """The class of the engine's driver."""
    return resolve_name(_DRIVERS[request.param])
