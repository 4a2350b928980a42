"""Runs the probes on an attention kernel, and judges its outputs."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from .._forward.batch_case import BatchCase
from .._forward.batch_fields import RequestCase
from . import reference
from .bench import Bench
from .calling import WrongResult
from .case import COLOURS, PROBES, KernelCase
from .far import NoFarPages
from .naming import Suspect
from .probes import AMPLITUDE, Inputs, coded_inputs, exact_sums

_FAR_PAST_A_WINDOW, _MAX_IGNORED_WINDOW = 300, 1 << 14


class _Probes:
    """One method for each probe. Each has random numbers of its own, so that it is the same whichever others run."""

    def __init__(self, bench: Bench) -> None:
        self._bench = bench

    def _rng(self, stream: int) -> np.random.Generator:
        return np.random.default_rng([self._bench.case.batch.seed, stream])

    @cached_property
    def _equal(self) -> Inputs:
        return coded_inputs(self._bench, self._rng(0), 1)

    @cached_property
    def _equal_sums(self) -> tuple[torch.Tensor, torch.Tensor]:
        return exact_sums(self._bench, self._equal)

    def _first(self, wrong: torch.Tensor) -> Suspect | None:
        """`wrong` is [tokens, heads]."""
        return Suspect(self._bench, *wrong.nonzero()[0].tolist()) if wrong.any() else None

    def _inexact(self, inputs: Inputs, sums: tuple[torch.Tensor, torch.Tensor], far: bool = False) -> Suspect | None:
        unit = -AMPLITUDE if far else AMPLITUDE  # so that an output which an earlier launch left behind is wrong
        out = self._bench.launch(inputs.q, inputs.k, inputs.v * unit, far)
        return self._first(((out * (sums[1] / unit)).round() != sums[0]).any(-1))

    def values(self) -> None:
        if suspect := self._inexact(self._equal, self._equal_sums):
            raise WrongResult("values", f"{suspect}: {suspect.misreading(self._equal)}")

    def keys(self) -> None:
        inputs = coded_inputs(self._bench, self._rng(1), COLOURS)
        if suspect := self._inexact(inputs, exact_sums(self._bench, inputs)):
            raise WrongResult("keys", f"{suspect}: {suspect.wrong_keys(inputs)}")

    def poison(self) -> None:
        inputs, unused = self._equal, self._bench.tensor(~self._bench.live)[:, None, None]
        k, v = (rows.masked_fill(unused, torch.nan) for rows in (inputs.k, inputs.v))
        out = self._bench.launch(inputs.q, k, v)
        if suspect := self._first(~out.isfinite().all(-1)):
            raise WrongResult("poison", f"{suspect}: {suspect.leak(inputs)}")

    def far(self) -> None:
        if suspect := self._inexact(self._equal, self._equal_sums, far=True):
            where = f"the pages lie above number {self._bench.skipped_pages:,}, where a narrow index overflows"
            raise WrongResult("far", f"{suspect}: {suspect.misreading(self._equal, far=True)}; {where}")

    def reference(self) -> None:
        errors, allowed = reference.relative_errors(self._bench, self._rng(2)), reference.tolerance(self._bench)
        if suspect := self._first(wrong := ~(errors <= allowed)):
            parts = ", ".join(["the scale, which is head_dim ** -0.5", *self._bench.case.extras])
            raise WrongResult(
                "reference",
                f"{suspect}: the output is {float(errors[wrong][0]):.1%} from a float32 reference, where rounding "
                f"explains {allowed:.1%}; check {parts}, the softmax, and which key meets which query",
            )


def _ignores_its_window(kernel: Callable[..., Any], case: KernelCase, device: torch.device) -> bool:
    """Whether it reads the whole of a request that is far longer than its window."""
    if (window := case.batch.sliding_window) is None or window > _MAX_IGNORED_WINDOW:
        return False
    request = RequestCase(window + _FAR_PAST_A_WINDOW, min(2, max(each.extend_len for each in case.batch.requests)))
    whole = replace(case, batch=BatchCase((request,), case.batch.page_size))
    bench = Bench(lambda *arguments, **keywords: kernel(*arguments[:-1], window, **keywords), whole, device)
    probes = _Probes(bench)
    return probes._inexact(probes._equal, probes._equal_sums) is None


def probe_attention(kernel: Callable[..., Any], case: KernelCase, device: torch.device) -> dict[str, str | None]:
    """Raises WrongResult, or returns for each probe why it could not be run, or None if it passed."""
    bench, outcomes = Bench(kernel, case, device), dict[str, str | None]()
    probes = _Probes(bench)
    for name in (each for each in PROBES if each in case.probes and bench.readers):
        try:
            outcomes[name] = getattr(probes, name)()
        except NoFarPages as reason:
            outcomes[name] = str(reason)
        except WrongResult as error:
            if error.probe == "values" and _ignores_its_window(kernel, case, device):
                advice = "the kernel ignores `window`: if it is meant to, give it no windows (windows=False)"
                raise WrongResult("window", f"{error.args[1]}; {advice}") from None
            raise
    return outcomes
