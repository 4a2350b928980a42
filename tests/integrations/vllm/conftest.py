"""Real vLLM engines with the switch on. Run this folder in a process of its own: vLLM chooses its platform once."""

import importlib.util
from unittest import mock

import pytest


@pytest.fixture(scope="session", autouse=True)
def _environment():
    if importlib.util.find_spec("vllm") is None:
        pytest.skip("vLLM is not installed; scripts/test-engines builds an environment with it")
    from integrations.vllm.rig import SITE, environment

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(SITE)
        for name, value in environment().items():
            patch.setenv(name, value)
        yield


@pytest.fixture
def shelf():
    import shelf_connector

    with mock.patch.object(shelf_connector, "shelf", shelf_connector.Shelf()):
        yield shelf_connector.shelf
