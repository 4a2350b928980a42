"""Makes a campaign's suite from a kernel's space, and decides what is a finding and what has no verdict."""

from collections.abc import Collection, Iterable
from typing import Any

import torch

from kvcanary import validation

from .._fuzz.suite import Cause, FromSeed, Property, Suite, Unchecked, WorkerConfig, cause_of
from .._fuzz.targets import load_target
from .calling import CannotRun, WrongResult, root_of
from .probing import ProbeResults
from .space import KernelSpace

# A case may have to wait for a compiler, or for Triton's interpreter.
_PATIENCE_ON_A_GPU, _PATIENCE_ON_A_CPU = 180, 600


def _brief(error: Exception) -> str:
    lines = str(error).removeprefix("kv-canary: ").strip().splitlines() or [""]
    return lines[0][:200]


class _KernelProperty:
    """Checks a case, and tells the causes of its failures apart.

    Two failures of one probe are two findings if they need different settings, as a window and a cap. Only shrinking
    tells which settings a failure needs. So a failure takes the cause of an earlier finding if its case has all of that
    finding's settings, and otherwise it is named by every unusual setting that it has.

    A known finding must hide no other. So it lends its cause only if the case fails with just that finding's settings.
    """

    def __init__(self, space: KernelSpace, config: WorkerConfig, device: torch.device) -> None:
        self._space, self._device, self._replaying = space, device, config.replaying
        self._known, self._findings = config.known, {*config.known, *config.reported}
        self._case: Any = None  # the one that ran last

    def _run(self, case: Any) -> ProbeResults:
        self._case = case
        return self._space.PROBES(self._space.kernel, case, self._device).run()

    def check(self, case: Any, device: torch.device) -> Iterable[str]:
        if obstacle := self._space.obstacle(case):
            raise Unchecked(obstacle)
        results = self._run(case)
        error, failures = results.error, list[Exception](results.failures)
        if isinstance(error, torch.OutOfMemoryError) and not failures:
            raise error
        if error and not isinstance(error, NotImplementedError | CannotRun | torch.OutOfMemoryError):
            failures.insert(0, error)
        probes = [*results.passed, *(failure.probe for failure in results.failures)]
        reached = [*self._space.reached_by(case), *(f"the probe {name}" for name in probes)]
        if failures:
            group = ExceptionGroup("kv-canary: the kernel failed", failures)
            group.reached = reached  # type: ignore[attr-defined]
            raise group
        if isinstance(error, CannotRun):
            raise Unchecked(f"cases that cannot be run here ({_brief(error)})")
        if error:
            raise Unchecked(f"cases that the kernel refused ({type(error).__name__}: {_brief(error)})")
        # A saved case may be a finding of just the probe that cannot run.
        if results.not_run and (self._replaying or not results.passed):
            name, reason = next(iter(results.not_run.items()))
            raise Unchecked(f"cases whose probe {name!r} cannot run here ({reason})")
        if not results.passed:
            raise Unchecked("cases with no token")
        return reached

    def cause(self, error: Exception) -> Cause:
        if not isinstance(error, WrongResult):
            return cause_of(root_of(error))
        probe, settings = f"the probe {error.probe}", self._space.unusual_settings(self._case)
        earlier = [cause for cause in self._findings if cause[0] == probe and settings.keys() >= set(cause[1:])]
        for cause in sorted(earlier, key=lambda cause: (len(cause), cause)):
            if cause not in self._known or self._fails_with_only(cause[1:], error.probe):
                return cause
        return (probe, *settings)

    def _fails_with_only(self, settings: Collection[str], probe: str) -> bool:
        plainer = self._space.with_only(self._case, settings)
        if plainer == self._case:
            return True
        results = self._space.PROBES(self._space.kernel, plainer, self._device).run()
        return results.error is not None or any(failure.probe == probe for failure in results.failures)

    def explain(self, case: Any) -> str:
        results = self._run(case)
        self._findings.update(map(self.cause, results.failures))
        if len(results.failures) == 1 and not results.error:
            text = results.failures[0].diagnosis()
        else:
            text = "".join(f"\n{each}{each.diagnosis()}" for each in results.failures if each.diagnose)
        if settings := self._space.unusual_settings(case):
            text += f"\nThe case has {', '.join(dict.fromkeys(settings.values()))}."
            text += " If the kernel is not for that, rule it out with @supports."
        return text


def kernel_suite(space_type: type[KernelSpace], config: WorkerConfig, device: torch.device) -> Suite:
    if not callable(kernel := load_target(config.target or "")):
        raise validation.error(f"{config.target!r} must be a function, got {type(kernel).__name__}")
    space = space_type(kernel, device, config.seed)
    kernel_property = _KernelProperty(space, config, device)
    tested = Property(
        space.KIND.property_name,
        FromSeed(space.draw),
        kernel_property.check,
        weight=2,
        planned=lambda random, device: space.planned(random),
        cause=kernel_property.cause,
        simpler=space.simpler,
        explain=kernel_property.explain,
    )
    return Suite(
        [tested],
        f"{config.target} on {torch.cuda.get_device_name(device) if space.on_a_gpu else 'the CPU'}",
        space.situations(),
        goes_on=True,
        patience=_PATIENCE_ON_A_GPU if space.on_a_gpu else _PATIENCE_ON_A_CPU,
        enough_cases=2 * len(space.singles),
    )
