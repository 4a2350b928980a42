"""The comparison, on KV whose rounding and damage are known."""

import pytest
import torch

from kvcanary import KVView, Reason
from kvcanary.serving.guard import Guard
from kvcanary.serving.recompute import Auditor, LayerGroup, Numerics, Planner, Span, Stage
from kvcanary.serving.requests import FinishedRequest
from kvcanary.serving.settings import Settings
from kvcanary.serving.status_files import NOISY_SUSPECTS

LAYERS, TOKENS = 8, 96


class Model:
    """Its KV is `truth`, off by `noise` in each layer after the first. K is a hundred times as large as V."""

    def __init__(self, device, dtype=torch.bfloat16, noise=0.005, is_state=False, **numerics):
        self.random, self.noise, self.dtype = torch.Generator().manual_seed(0), noise, dtype
        self.device, self.is_state = device, is_state
        self.scale = torch.tensor([100.0] * 32 + [1.0] * 32)
        self.truth = self.draw()
        self.guard = Guard(Settings("log"), "toy", "rank 0", sinks=[])
        self.auditor = Auditor(self.guard, Numerics(torch.bfloat16, **numerics))
        self.stages = []

    def draw(self):
        return torch.randn(LAYERS, 1 if self.is_state else TOKENS, 2, 64, generator=self.random) * self.scale

    def compute(self):
        return self.truth + self.draw() * self.noise * (torch.arange(LAYERS) > 0).view(-1, 1, 1, 1)

    def spans(self, kv, start=0):
        if self.dtype.itemsize == 1:  # on a GPU, a larger number would become NaN
            kv = kv.clamp(torch.finfo(self.dtype).min, torch.finfo(self.dtype).max)
        views = [(number, KVView(layer.clone())) for number, layer in enumerate(kv.to(self.device, self.dtype))]
        slots = torch.arange(start, kv.shape[1], device=self.device)
        return [Span(LayerGroup("all", views, self.is_state), slots, TOKENS - 1 if self.is_state else start)]

    def audit(self, served, start=0, rerun=None, prefill_end=80):
        """The violations that one request adds."""
        before, planner = len(self.guard.report().violations), Planner(1)
        ticket = planner.offer(
            FinishedRequest(id="r", tokens=range(TOKENS), hit_end=32, load_end=48, prefill_end=prefill_end)
        )
        self.auditor.keep([(tuple(ticket), self.spans(served, start))])
        while planner:
            (order,) = planner.take(TOKENS, 1)
            self.stages.append(order.stage)
            spans = self.spans(rerun(order.stage) if rerun else self.compute())
            if order.coarsens:
                self.auditor.coarsen(spans)
            planner.finish(order, *self.auditor.compare([(order.number, int(order.stage), spans)]))
        self.progress = planner.progress()
        return self.guard.report().violations[before:]


def from_layer(first, noise):
    return torch.where(torch.arange(LAYERS) >= first, noise, 0.005).view(-1, 1, 1, 1)


@pytest.fixture
def model(kvcanary_device):
    return lambda *arguments, **options: Model(kvcanary_device, *arguments, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize(
    ("place", "found"),
    [
        ((slice(None), slice(16, 32)), (0, 16, "prefix hit")),
        ((slice(None), 40), (0, 40, "load")),
        ((slice(5, None), slice(53, 69)), (5, 53, "prefill")),
        ((1, slice(80, None), slice(None), slice(32, None)), (1, 80, "decode")),  # V alone
    ],
)
def test_foreign_kv_is_named_by_its_first_layer_position_and_origin(model, dtype, place, found):
    toy = model(dtype)
    served = toy.compute()
    assert toy.audit(served) == ()
    served[place] = toy.draw()[place]
    (violation,) = toy.audit(served)
    assert (violation.reason, violation.request_id) == (Reason.RECOMPUTE_MISMATCH, "r")
    assert (violation.layer, violation.position, violation.origin) == found
    assert violation.limit < violation.error < 3
    assert f"layer {found[0]}" in str(violation)


def test_a_noisy_model_is_a_suspect_once_and_never_reported(model):
    toy = model(noise=0.1)
    assert [toy.audit(toy.compute()) for _ in range(5)] == [()] * 5
    assert toy.stages == [Stage.FRESH, Stage.CONTROL, Stage.COARSE] + [Stage.FRESH] * 4


def test_traffic_that_is_all_wrong_never_becomes_the_norm(model):
    toy = model()
    for _ in range(20):
        served = toy.compute()
        served[2:, 80:] *= 1.2
        assert [each.layer for each in toy.audit(served)] == [2]


@pytest.mark.parametrize(
    ("layer", "has_experts", "is_found"), [(1, False, True), (6, False, False), (1, True, False), (0, True, True)]
)
def test_one_token_is_judged_only_where_rounding_cannot_make_it_jump(model, layer, has_experts, is_found):
    toy = model(has_experts=has_experts)
    served = toy.compute()
    served[layer, 50] = toy.draw()[layer, 50]
    assert bool(toy.audit(served)) == is_found


@pytest.mark.parametrize(
    ("layer", "tokens", "is_found"), [(0, slice(50, 51), True), (1, slice(50, 51), False), (1, slice(48, 64), True)]
)
def test_after_a_recurrent_layer_only_runs_are_judged(model, layer, tokens, is_found):
    toy = model(has_scans=True)
    served = toy.compute()
    served[layer, tokens] += 0.3 * toy.draw()[layer, tokens]
    assert bool(toy.audit(served)) == is_found


def test_a_bug_that_the_chunked_reruns_share_is_found(model):
    toy = model()
    served = toy.compute()
    served[2:, 48:] = toy.draw()[2:, 48:]
    found = toy.audit(served, rerun=lambda stage: toy.compute() if stage is Stage.FRESH else served)
    assert [(each.layer, each.position) for each in found] == [(2, 48)]


def test_one_noisy_request_does_not_excuse_the_next(model):
    toy = model(noise=from_layer(4, 0.3))
    assert toy.audit(toy.compute()) == ()
    toy.noise = 0.005
    served = toy.compute()
    served[5:, 80:] = 0
    assert [each.layer for each in toy.audit(served)] == [5]


@pytest.mark.parametrize(("layer", "factor", "is_found"), [(6, 1.2, False), (6, 0, True), (2, 1.2, True)])
def test_a_short_answer_may_jump_whole_in_a_deep_layer(model, layer, factor, is_found):
    """A healthy SmolLM2 in SGLang was 21% off in four tokens of a short answer, from layer 17 on."""
    toy = model()
    served = toy.compute()
    served[layer:, 92:] *= factor
    assert bool(toy.audit(served, prefill_end=91)) == is_found


def test_a_short_answer_is_judged_in_a_mixture_of_experts(model):
    toy = model(has_experts=True)
    served = toy.compute()
    served[1:, 91:] = toy.draw()[1:, 91:]
    assert [(each.layer, each.origin) for each in toy.audit(served, prefill_end=91)] == [(1, "decode")]


@pytest.mark.parametrize(("first_wrong", "is_found"), [(1, True), (6, False)])
def test_a_state_after_experts_is_judged_by_most_of_its_layers(model, first_wrong, is_found):
    toy = model(is_state=True, has_experts=True)
    served = toy.compute()
    served[first_wrong:] = 0
    assert bool(toy.audit(served)) == is_found


def test_sketches_that_wait_are_bounded_in_bytes(model, monkeypatch):
    monkeypatch.setattr("kvcanary.serving.recompute.auditor.MAX_KEPT_BYTES", 1)
    toy = model()
    toy.auditor.keep([((7, "earlier", (), False), toy.spans(toy.compute()))])
    assert (toy.audit(toy.draw()), toy.progress["totals"]["requests_recomputed"]) == ((), 0)
    toy.auditor.forget([7])
    assert toy.audit(toy.draw())


def test_reruns_that_disagree_do_not_blind_the_first_layer(model):
    toy = model()
    assert [each.layer for each in toy.audit(toy.draw(), rerun=lambda stage: toy.draw())] == [0]


@pytest.mark.parametrize("has_experts", [False, True])
@pytest.mark.parametrize("layer", [1, 3])
def test_a_fault_that_spoils_every_rerun_is_not_taken_for_noise_in_a_shallow_layer(model, layer, has_experts):
    toy = model(noise=from_layer(layer, 0.3), has_experts=has_experts)
    assert [each.layer for _ in range(3) for each in toy.audit(toy.compute())] == [layer] * 3


@pytest.mark.parametrize("options", [{"dtype": torch.float8_e4m3fn}, {"is_quantised": True}, {"has_scans": True}])
def test_coarse_numbers_and_recurrent_layers_may_be_that_noisy(model, options):
    toy = model(noise=0.25, **options)
    assert (toy.audit(toy.compute()), toy.progress["totals"]["requests_recomputed"]) == ((), 1)


@pytest.mark.parametrize(
    "options",
    [
        {"noise": from_layer(4, 0.6)},
        {"noise": from_layer(1, 0.6), "dtype": torch.float8_e4m3fn},
        {"noise": from_layer(1, 2), "is_state": True},
    ],
    ids=["deep layers", "fp8", "a state"],
)
def test_where_noise_could_be_that_large_the_request_is_neither_reported_nor_cleared(model, options):
    toy = model(**options)
    for _ in range(3):
        assert toy.audit(toy.compute()) == ()
        assert (toy.progress["totals"]["requests_recomputed"], toy.progress["causes"]) == (0, {NOISY_SUSPECTS: 1})


@pytest.mark.parametrize("tokens", [slice(93, None), slice(20, 27), slice(None, None, 3)], ids=str)
def test_a_few_tokens_that_differ_in_every_run_are_not_cleared(model, tokens):
    def spoilt(*_):
        kv = toy.compute()
        kv[1:, tokens] = toy.draw()[1:, tokens]
        return kv

    toy = model()
    assert (toy.audit(spoilt(), rerun=spoilt), toy.progress["causes"]) == ((), {NOISY_SUSPECTS: 1})


@pytest.mark.parametrize("last", ["foreign", "NaN"])
def test_a_suspect_is_not_cleared_by_a_control_run_that_shares_its_bug_and_another_that_is_spoilt(model, last):
    toy = model()
    served, coarse = toy.compute(), toy.compute()
    served[4:], coarse[4:] = toy.draw()[4:], toy.draw()[4:] if last == "foreign" else torch.nan
    reruns = {Stage.FRESH: toy.compute(), Stage.CONTROL: served, Stage.COARSE: coarse}
    assert (toy.audit(served, rerun=reruns.get), toy.progress["causes"]) == ((), {NOISY_SUSPECTS: 1})


def test_the_noise_of_a_fault_is_not_remembered(model):
    toy = model(noise=from_layer(4, 0.6))
    toy.audit(toy.compute())
    toy.noise = 0.005
    served = toy.compute()
    served[5:, 80:] *= 1.35
    assert [each.layer for each in toy.audit(served)] == [5]


@pytest.mark.parametrize("value", [0, torch.nan, torch.inf])
def test_a_window_is_compared_where_both_hold_it(model, value):
    toy = model()
    served = toy.compute()
    served[:, :70] = value
    assert toy.audit(served, start=70) == ()
    assert [each.position for each in toy.audit(served, start=64)] == [64]


def test_a_rerun_of_nan_is_not_counted_as_a_comparison(model):
    toy = model()
    assert toy.audit(toy.compute(), rerun=lambda stage: toy.compute() * torch.nan) == ()
    assert toy.progress["causes"] == {"with no KV that could be compared": 1}


def test_a_foreign_state_is_found(model):
    toy = model(is_state=True)
    served = toy.compute()
    assert toy.audit(served) == ()
    served[3] = toy.draw()[3]
    assert [(each.layer, each.position, each.origin) for each in toy.audit(served)] == [(3, TOKENS - 1, "load")]


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz])
def test_coarsening_keeps_every_finite_number_finite_and_near(model, dtype):
    toy = model()
    values = torch.arange(256, dtype=torch.uint8, device=toy.device).view(dtype)[None]
    before = values.float()
    toy.auditor.coarsen([Span(LayerGroup("all", [(0, KVView(values))]), torch.tensor([0], device=toy.device))])
    finite, limits = before.isfinite(), torch.finfo(dtype)
    moved = (values.float() - before)[finite].abs()
    assert moved.any()
    assert (moved <= (before[finite].abs() + limits.tiny) * limits.eps).all()
