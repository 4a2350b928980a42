"""The launcher leans on Triton's internals, so a release that has not been tested must prove itself."""

import pytest
from toy import Toy

from kvcanary import Reason, configure

launch = pytest.importorskip("kvcanary.kernels.launch", reason="Triton is not available on this platform")


@pytest.fixture(autouse=True)
def _untested(monkeypatch):
    monkeypatch.setattr(launch, "TESTED", False)
    monkeypatch.setattr(launch, "_loaded", {})
    configure._pass_trial.cache_clear()


def test_one_that_passes_its_trial_is_used(kvcanary_device):
    toy = Toy(kvcanary_device, "triton")
    assert configure._pass_trial.cache_info().currsize == 1
    toy.step((0, 1, 1))
    assert toy.found() == [(Reason.UNWRITTEN, 0, 0, 0)]


@pytest.mark.parametrize(
    ("launcher", "cause"), [(lambda *arguments: None, "differ from the reference's"), (lambda: None, "TypeError")]
)
def test_one_that_does_nothing_or_raises_is_refused(kvcanary_device, monkeypatch, launcher, cause):
    monkeypatch.setattr(launch, "load", lambda variants, device: [launcher] * len(variants))
    with pytest.raises(ValueError, match=rf"Triton {launch.VERSION} does not run the kernels \(tested: .*{cause}"):
        Toy(kvcanary_device, "triton")
