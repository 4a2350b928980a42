"""Runs a case's probes on a kernel. A probe is one choice of inputs, with a way to judge the result."""

from collections.abc import Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch

from .calling import Kernel, WrongResult, call, dirty_allocations
from .far import NoFarPages, launch_far
from .memory import ReadOnlyArguments


class Launcher:
    """Launches a kernel, and remembers whether it has ever changed an argument that it may only read."""

    def __init__(self, kernel: Kernel, device: torch.device) -> None:
        self.kernel, self.device = kernel, device
        self.changed_input: str | None = None

    def launch(
        self,
        read_only: ReadOnlyArguments,
        arguments: Collection[Any],
        keywords: Mapping[str, Any],
        *,
        far: bool = False,
        dirty: bool = False,
    ) -> Any:
        """`far` says that a cache is a far one. With `dirty`, all that the kernel allocates begins as NaN."""
        run = partial(call, self.kernel, self.device, *arguments, **keywords)
        with dirty_allocations() if dirty else nullcontext():
            result = launch_far(run, self.device) if far else run()
        self.changed_input = self.changed_input or read_only.changed()
        return result


@dataclass
class ProbeResults:
    passed: list[str] = field(default_factory=list)
    not_run: dict[str, str] = field(default_factory=dict)  # with the reason
    failures: list[WrongResult] = field(default_factory=list)
    error: Exception | None = None  # what the kernel raised. No probe ran after it


class Probes:
    """The probes of one kind of kernel, on one case. Each is a method that raises `WrongResult`."""

    # Each probe, in order, and those whose failure on the same case would explain its own. It is then left out.
    FOLLOWS: ClassVar[Mapping[str, tuple[str, ...]]]

    def __init__(self, kernel: Kernel, case: Any, device: torch.device) -> None:
        self.launcher, self.case, self.device = Launcher(kernel, device), case, device

    def chosen(self) -> Collection[str]:
        """The probes to run: none, if the case gives the kernel no work."""
        raise NotImplementedError

    def rng(self, stream: int) -> np.random.Generator:
        """Each probe has random numbers of its own, so that it is the same whichever others run."""
        return np.random.default_rng([self.case.seed, stream])

    def run(self) -> ProbeResults:
        results, chosen = ProbeResults(), self.chosen()
        for name, earlier in self.FOLLOWS.items():
            if name not in chosen or any(failure.probe in ("output", *earlier) for failure in results.failures):
                continue
            try:
                getattr(self, name)()
                results.passed.append(name)
            except NoFarPages as reason:
                results.not_run[name] = str(reason)
            except WrongResult as failure:
                results.failures.append(failure)
            except Exception as error:
                results.error = error
                break
        if changed := self.launcher.changed_input:
            results.failures.append(WrongResult("inputs", f"the kernel changed its input {changed}"))
        return results
