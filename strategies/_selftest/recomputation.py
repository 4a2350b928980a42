"""The comparison of served KV with recomputed KV: rounding never alarms, and a foreign run of tokens always does."""

from dataclasses import dataclass
from typing import Annotated

import torch
from hypothesis import strategies as st
from pydantic import Field

from kvcanary import KVView
from kvcanary.serving.guard import Guard
from kvcanary.serving.recompute import Auditor, LayerGroup, Numerics, Planner, Span
from kvcanary.serving.recompute.judging import RUN
from kvcanary.serving.recompute.sketches import WIDTH, signs, sketch_each
from kvcanary.serving.requests import FinishedRequest
from kvcanary.serving.settings import Settings
from kvcanary.violation_log import quiet

from .._bounds import SEEDS
from .._fields import Checked
from .._forward.batch_fields import Seed
from .._forward.kv_layouts import KVLayout, kv_layouts
from .._saved.registry import saved_as
from .oracles.differential import Discrepancy

_DTYPES = ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
_LEAST_ROW = 8  # elements. A shorter row of another request's can lie close to the right one by chance


@saved_as("recomputed KV")
@dataclass(frozen=True)
class RecomputeCase(Checked):
    """A request of `before + RUN + after` tokens. If `layer` is not None, the middle run is foreign from there on."""

    layout: KVLayout
    before: Annotated[int, Field(ge=0, le=1024)] = 0
    after: Annotated[int, Field(ge=0, le=1024)] = 0
    layer: Annotated[int, Field(ge=0)] | None = None
    seed: Seed = 0


@st.composite
def recompute_cases(draw: st.DrawFn) -> RecomputeCase:
    layout, lengths = draw(kv_layouts(dtypes=_DTYPES)), st.integers(0, 40)
    wide = [number for number, each in enumerate(layout.layers) if each.heads * each.head_dim >= _LEAST_ROW]
    return RecomputeCase(layout, draw(lengths), draw(lengths), draw(st.sampled_from([None, *wide])), draw(SEEDS))


def plain_sketch(view: KVView, slots: torch.Tensor) -> torch.Tensor:
    """The specification of a sketch, as a product with a matrix: `[slots, halves, WIDTH]`."""
    signed = (view.read(slots).cpu().double() * signs(view.row_shape, torch.device("cpu"))).flatten(1)
    element, last = torch.arange(signed.shape[1]), view.row_shape[-1]
    halves = 2 if last % (2 * WIDTH) == 0 else 1
    bucket = element % last * halves // last * WIDTH + element % WIDTH
    return (signed @ torch.eye(halves * WIDTH, dtype=torch.float64)[bucket]).unflatten(1, (halves, WIDTH))


def check_recomputation(case: RecomputeCase, device: torch.device) -> None:
    generator, length = torch.Generator().manual_seed(case.seed), case.before + RUN + case.after
    views = case.layout.build(length + 3, device)
    group = LayerGroup("all", list(enumerate(views)))
    truth = [torch.randn((length, *view.row_shape), generator=generator) for view in views]

    def compute(foreign_from: int | None) -> list[Span]:
        """Each run has its own slots, and its own rounding."""
        slots = torch.randperm(length + 3, generator=generator)[:length].to(device)
        for layer, (view, exact) in enumerate(zip(views, truth, strict=True)):
            values = exact * (1 + 2**-9 * torch.randn(exact.shape, generator=generator).clamp(-2, 2))
            if foreign_from is not None and layer >= foreign_from:
                values[case.before : case.before + RUN].normal_(generator=generator)
            view.write(slots, values.to(view.dtype).to(device))
        return [Span(group, slots)]

    served = compute(case.layer)
    found = torch.from_numpy(sketch_each([served])[0]["all"].between(0, length)).double()
    right = torch.cat([plain_sketch(view, served[0].slots) for view in views], 1)
    if not torch.allclose(found, right, rtol=1e-4, atol=1e-3):
        raise Discrepancy(f"a sketch is up to {(found - right).abs().max():.3g} off its plain sums")

    guard, planner = Guard(Settings("log"), "fuzzer", "rank 0", sinks=[]), Planner(1)
    auditor = Auditor(guard, Numerics(torch.bfloat16))
    ticket = planner.offer(FinishedRequest(id=0, tokens=range(length), prefill_end=length))
    auditor.keep([(ticket, served)] if ticket else [])
    with quiet():
        while reruns := planner.take(length, 1):
            spans = compute(None)
            if reruns[0].coarsens:
                auditor.coarsen(spans)
            planner.finish(reruns[0], *auditor.compare([(reruns[0].number, reruns[0].stage, spans)]))
    guard.close()
    violations = guard.report().violations
    blamed = [(each.layer, each.position in range(case.before, case.before + RUN)) for each in violations]
    if blamed != ([] if case.layer is None else [(case.layer, True)]):
        wanted = "nothing" if case.layer is None else f"layer {case.layer}, from position {case.before}"
        raise Discrepancy(f"expected {wanted}, found {[str(each) for each in violations]}")
