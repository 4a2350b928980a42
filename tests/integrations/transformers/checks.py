"""The two verdicts, for any device."""

from unittest.mock import patch

import pytest
from integrations.transformers.rig import CPU, EVERY_CHECK, PROMPTS, generate

from kvcanary import Canary, CanaryViolation
from kvcanary.integrations.transformers import attach


def _spy(name):
    return patch.object(Canary, name, autospec=True, side_effect=getattr(Canary, name))


def check_clean(setup, device=CPU, samples=1):
    """A healthy engine under pressure raises no alarm, and the canary did follow it. Returns the outputs."""
    with _spy("restore") as restore, _spy("copy") as copy, _spy("free") as free, attach(**EVERY_CHECK) as canary:
        outputs = generate(setup, device, samples=samples, **({"num_pages": 16} if samples > 1 else {}))
    assert [output.error for output in outputs.values()] == [None] * len(PROMPTS) * samples
    canary.assert_clean()
    report = canary.report()
    assert report.tokens_written >= sum(len(output.generated_tokens) for output in outputs.values())
    assert report.entries_audited == report.entries_verified > report.digests_checked > 0
    assert (report.requests_recomputed, report.requests_not_recomputed) == (len(outputs), 0), report
    assert report.identity_unchecked == report.entries_skipped == 0
    assert (restore.called, copy.called) == (setup.offload, samples > 1)
    assert free.call_args.args[0].backend == ("reference" if device.type == "cpu" else "triton")
    return outputs


def check_caught(fault, reason, setup, device=CPU, **workload):
    """The first step to go wrong is blamed on `reason`. Returns the exception."""
    with pytest.raises(CanaryViolation) as caught, fault, attach(**EVERY_CHECK) as canary:
        generate(setup, device, **workload)
    violations = caught.value.violations
    first = min(violation.step for violation in violations)
    assert reason in {violation.reason for violation in violations if violation.step == first}, caught.value
    assert canary.report().violations == violations
    return caught.value
