"""Runs the probes on an attention kernel, and judges its outputs."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import torch

from ..._forward.batch_case import BatchCase
from ..._forward.batch_fields import RequestCase
from ..calling import Kernel, WrongResult
from ..case import KernelCase
from ..far import FAR_ADVICE
from ..probing import Probes
from . import reference
from .bench import Bench
from .coding import AMPLITUDE, CodedInputs, ExactSums, coloured_keys, equal_keys, exact_sums
from .extreme import huge_value, run_extreme
from .naming import WrongQuery

_FAR_PAST_A_WINDOW, _MAX_IGNORED_WINDOW = 300, 1 << 14


class AttentionProbes(Probes):
    FOLLOWS: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "values": (),
        "keys": ("values",),
        "poison": (),
        "far": ("values",),
        "reference": ("values", "keys"),
        "extreme": ("values", "keys"),
    }
    case: KernelCase

    def __init__(self, kernel: Kernel, case: KernelCase, device: torch.device) -> None:
        super().__init__(kernel, case, device)
        self._bench = Bench(self.launcher, case)

    def chosen(self) -> Collection[str]:
        return self.case.probes if self._bench.readers else ()

    @cached_property
    def _equal(self) -> CodedInputs:
        return equal_keys(self._bench, self.rng(0))

    @cached_property
    def _equal_sums(self) -> ExactSums:
        return exact_sums(self._bench, self._equal)

    def _first(self, wrong: torch.Tensor) -> WrongQuery | None:
        """`wrong` is [tokens, heads]."""
        return WrongQuery(self._bench, *wrong.nonzero()[0].tolist()) if wrong.any() else None

    def _inexact(self, inputs: CodedInputs, exact: ExactSums, far: bool = False) -> WrongQuery | None:
        unit = -AMPLITUDE if far else AMPLITUDE  # so that an output which an earlier launch left behind is wrong
        out = self._bench.launch(inputs.q, inputs.k, inputs.v * unit, far=far).values
        return self._first(((out * (exact.counts / unit)).round() != exact.sums).any(-1))

    def _dirty_workspaces(self, value: float) -> None:
        """Some row is longer in this launch than in the case, and scores higher. What that leaves must not matter."""
        if self._bench.has_unequal_lengths:
            inputs = self._equal
            self._bench.launch(inputs.q, torch.zeros_like(inputs.k), torch.full_like(inputs.v, value), rotated=True)

    def values(self) -> None:
        self._dirty_workspaces(AMPLITUDE)
        if query := self._inexact(self._equal, self._equal_sums):
            raise WrongResult("values", str(query), lambda: self._why_values_are_wrong(query))

    def _why_values_are_wrong(self, query: WrongQuery) -> str:
        inputs, outputs = self._equal, []
        for value in (AMPLITUDE, -AMPLITUDE):
            self._dirty_workspaces(value)
            outputs.append(self._bench.launch(inputs.q, inputs.k, inputs.v).values.clone())
        first, second = outputs
        if not torch.allclose(first, second, rtol=0.1, atol=0.1, equal_nan=True):
            return "the same inputs give another output after another launch: a workspace is stale, or there is a race"
        return query.misreading(inputs) + self._advice_on_windows()

    def _advice_on_windows(self) -> str:
        """Some kernels read the whole of a request that is far longer than its window."""
        case, window = self.case, self.case.batch.sliding_window
        if window is None or window > _MAX_IGNORED_WINDOW or case.top_k:
            return ""

        def with_the_window(*arguments: Any, **keywords: Any) -> Any:
            return self.launcher.kernel(*arguments[:-1], window, **keywords)

        with_the_window.__wrapped__ = self.launcher.kernel  # type: ignore[attr-defined]
        request = RequestCase(window + _FAR_PAST_A_WINDOW, min(2, max(each.extend_len for each in case.batch.requests)))
        unlimited = replace(case, batch=BatchCase((request,), case.batch.page_size), probes=("values",))
        if AttentionProbes(with_the_window, unlimited, self.device).run().passed:
            return "; the kernel ignores `window`: if it is meant to, give it no windows (windows=False)"
        return ""

    def keys(self) -> None:
        inputs = coloured_keys(self._bench, self.rng(1))
        if query := self._inexact(inputs, exact_sums(self._bench, inputs)):
            raise WrongResult("keys", str(query), lambda: query.wrong_keys(inputs))

    def poison(self) -> None:
        bench, inputs = self._bench, self._equal
        unused = bench.tensor(~bench.live)[:, None, None]
        q, k, v = inputs.q.clone(), inputs.k.masked_fill(unused, torch.nan), inputs.v.masked_fill(unused, torch.nan)
        q[bench.real_tokens :] = torch.nan
        out = bench.launch(q, k, v, poisoned=True)
        finite = out.values.isfinite().all(-1)
        if query := self._first(~(finite if out.log_sum_exp is None else finite & out.log_sum_exp.isfinite())):
            raise WrongResult("poison", str(query), lambda: query.leak(inputs))

    def far(self) -> None:
        if query := self._inexact(self._equal, self._equal_sums, far=True):
            raise WrongResult("far", str(query), lambda: f"{query.misreading(self._equal, far=True)}; {FAR_ADVICE}")

    def reference(self) -> None:
        bench, rng = self._bench, self.rng(2)
        scoring = reference.random_scoring(bench, rng)
        errors, allowed = reference.reference_errors(bench, scoring, rng), reference.tolerance(bench)
        if query := self._first(wrong := ~(errors.values <= allowed)):
            parts = ["the scale, which is head_dim ** -0.5" if scoring.softmax_factor == 1 else "softmax_scale"]
            parts += [*self.case.extras, *(name for name, scale in scoring.kv_scales.items() if scale != 1)]
            raise WrongResult(
                "reference",
                f"{query}: the output is {float(errors.values[wrong][0]):.1%} from a float32 reference, where rounding "
                f"explains {allowed:.1%}; check {', '.join(parts)}, the softmax, and which key meets which query",
            )
        allowed = 2 * reference.score_tolerance(bench)
        if errors.log_sum_exp is not None and (query := self._first(wrong := ~(errors.log_sum_exp.abs() <= allowed))):
            raise WrongResult(
                "log-sum-exp",
                f"{query}: the output is right, but the log-sum-exp is off by {float(errors.log_sum_exp[wrong][0]):.3g}"
                "; it is the natural logarithm, over the final scores and any sink",
            )

    def extreme(self) -> None:
        value = huge_value(self._bench)
        result = run_extreme(self._bench, self.rng(3), value)
        if query := self._first(result.wrong):
            raise WrongResult("extreme", str(query), lambda: self._what_is_too_large(value))

    def _what_is_too_large(self, value: float) -> str:
        result = run_extreme(self._bench, self.rng(3), AMPLITUDE)
        if not result.wrong.any():
            return f"the output is wrong when V holds {value:,.0f}, as when a sum or a partial result overflows fp16"
        scores = result.scores[result.wrong]
        if result.wrong_total.any():
            what = "the weights do not sum to 1, or the output is not finite"
        elif result.leaked.any():
            what = "a masked key has weight, as when the mask is a finite number"
        else:
            what = "the highest score does not win, as when scores are clamped"
        return f"with scores of about {float(scores[scores.abs().argmin()]):,.0f}, {what}"
