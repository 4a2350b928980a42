"""Real SGLang engines with the switch on. Each runs in processes of its own, so this one never imports SGLang."""

import importlib.util

import pytest


@pytest.fixture(scope="module", autouse=True)
def _environment():
    if importlib.util.find_spec("sglang") is None:
        pytest.skip("SGLang is not installed; scripts/test-engines builds an environment with it")
    from integrations.sglang.rig import SITE, environment

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(SITE)
        for name, value in environment().items():
            patch.setenv(name, value)
        yield
