"""`run_workload` tells a clean run, a violation and a crash apart; workloads refuse bad values."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

from kvcanary import CanaryViolation, Reason
from kvcanary.engine import Cancel, EngineCrash, Request, Sizing, Step, Submit, Workload, run_workload
from kvcanary.simulator import Inject, SimulatedEngine, SimulatorConfig

REQUEST = Request(0, (1, 2, 3), 3)
WORKLOAD = Workload(Sizing(), (Submit(REQUEST), Step()))


def engine(mode="raise", fault=None, **methods):
    """A factory of simulated engines with some methods replaced."""

    def factory(sizing):
        config = SimulatorConfig(sizing, lifetimes="tracked")
        built = type("Engine", (SimulatedEngine,), methods)(config, mode=mode)
        if fault:
            built.apply(Inject(fault))
        return built

    return factory


def test_a_clean_run_is_finished_and_closed():
    calls = []
    factory = engine(finish=lambda self: calls.append("finish"), close=lambda self: calls.append("close"))
    assert run_workload(factory, WORKLOAD).steps == 3
    assert calls == ["finish", "close"]


@pytest.mark.parametrize("mode", ["raise", "log"])
@pytest.mark.parametrize(("fault", "reason"), [("negative-entry", Reason.BAD_SLOT), ("leak", Reason.LEAK)])
def test_a_violation_is_raised_in_either_mode(mode, fault, reason):
    closed = []
    with pytest.raises(CanaryViolation) as failure:
        run_workload(engine(mode, fault, close=lambda self: closed.append(True)), WORKLOAD)
    assert failure.value.violations[0].reason is reason
    assert closed == [True]


@pytest.mark.parametrize("method", ["__init__", "submit", "cancel", "step", "finish", "close"])
def test_a_crash_is_no_violation(method):
    def fail(*args, **kwargs):
        raise AssertionError("the engine's own")

    workload = Workload(Sizing(), (*WORKLOAD.events, Cancel(0)))
    with pytest.raises(EngineCrash, match="being built" if method == "__init__" else method) as failure:
        run_workload(engine(**{method: fail}), workload)
    assert not isinstance(failure.value, AssertionError)
    assert str(failure.value.__cause__) == "the engine's own"


def test_a_violation_outranks_the_crash_that_follows():
    def step(self):
        self.canary.free(torch.tensor([0]))
        raise IndexError

    with pytest.raises(CanaryViolation, match="DOUBLE_FREE"):
        run_workload(engine("log", step=step), WORKLOAD)


@pytest.mark.parametrize(
    ("methods", "kind", "message"),
    [
        ({"step": lambda self: [][0]}, EngineCrash, r"step\(\): IndexError"),
        ({"step": lambda self: True}, EngineCrash, "still had work"),
        ({"step": lambda self: False}, CanaryViolation, "no step was checked"),
        ({"submit": None}, ValueError, "has no 'submit'"),
    ],
)
def test_a_crash_in_close_does_not_hide_the_first_failure(methods, kind, message):
    closed = []

    def close(self):
        closed.append(True)
        raise KeyError

    with pytest.raises(kind, match=message):
        run_workload(engine(close=close, **methods), WORKLOAD)
    assert closed == [True]


@pytest.mark.parametrize("mode", ["raise", "log"])
def test_a_violation_in_close_is_raised(mode):
    with pytest.raises(CanaryViolation, match="DOUBLE_FREE"):
        run_workload(engine(mode, close=lambda self: self.canary.free(torch.tensor([0]))), WORKLOAD)


def test_an_engine_may_drop_its_canary_in_close():
    assert run_workload(engine(close=lambda self: vars(self).clear()), WORKLOAD).steps == 3


def test_a_stuck_engine_is_a_crash():
    with pytest.raises(EngineCrash, match="still had work"):
        run_workload(engine(step=lambda self: True), WORKLOAD)


@pytest.mark.parametrize("factory", [engine("none"), engine(step=lambda self: False)])
def test_a_canary_that_checked_nothing_does_not_pass(factory):
    with pytest.raises(CanaryViolation, match="no step was checked"):
        run_workload(factory, WORKLOAD)


@pytest.mark.parametrize("dropped", [0, 1])
def test_an_engine_that_drops_a_request_does_not_pass(dropped):
    def submit(self, request):
        if request.id != dropped:
            SimulatedEngine.submit(self, request)

    workload = Workload(Sizing(), (Submit(Request(0, (1, 2, 3))), Submit(Request(1, (1, 2, 4)))))
    assert run_workload(engine(), workload).tokens_written >= 4
    with pytest.raises(CanaryViolation, match="need at least 4 tokens to be computed, and the canary saw 3"):
        run_workload(engine(submit=submit), workload)


def test_an_engine_that_only_writes_does_not_pass():
    def step(self):
        self.canary.step = lambda batch: nullcontext(self.canary.write(batch))
        return SimulatedEngine.step(self)

    with pytest.raises(CanaryViolation, match="write was called without verify"):
        run_workload(engine(step=step, finish=lambda self: None), WORKLOAD)


def test_a_reset_hides_no_violation_and_loses_no_proof():
    assert run_workload(engine(finish=lambda self: self.canary.reset()), WORKLOAD).before_reset.steps == 3
    with pytest.raises(CanaryViolation, match="BAD_SLOT"):
        run_workload(engine("log", "negative-entry", finish=lambda self: self.canary.reset()), WORKLOAD)


def test_nothing_need_be_checked_if_nothing_ran():
    assert run_workload(engine(), Workload(Sizing(), (Submit(REQUEST), Cancel(0)))).steps == 0


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Request(0, ()), "the length of prompt must be"),
        (lambda: Request(0, [1]), "prompt must be a tuple"),
        (lambda: Request(0, (-1,)), "a token of prompt must be"),
        (lambda: Request(True, (1,)), "id must be"),
        (lambda: Request(0, (1,), 0), "max_new_tokens must be"),
        (lambda: Request(0, (1,), salt=1), "salt must be"),
        (lambda: Sizing(page_size=1.5), "page_size must be"),
        (lambda: Sizing(page_size=1 << 20), r"num_pages \* page_size must be"),
        (lambda: Step(0), "count must be from 1 to 1048576, got 0"),
        (lambda: Step(np.int64(1)), "count must be a plain int, got int64"),
        (lambda: Submit(None), "request must be"),
        (lambda: Workload(Sizing(), (REQUEST,)), "events must hold"),
        (lambda: Workload(Sizing(), (Submit(REQUEST),) * 2), "events submit request 0 twice"),
        (lambda: Workload(Sizing(), (Cancel(0), Submit(REQUEST))), "events cancel request 0 before"),
        (lambda: Workload(Sizing(num_pages=5), (Submit(REQUEST),)), "request 0 needs num_pages >= 6, got 5"),
        (lambda: Workload(Sizing(vocab_size=3), (Submit(REQUEST),)), "request 0 needs vocab_size >= 4, got 3"),
    ],
)
def test_bad_values_are_refused(build, message):
    with pytest.raises(ValueError, match=f"^kv-canary: {message}"):
        build()


@pytest.mark.parametrize(
    ("factory", "workload", "cause"),
    [
        (WORKLOAD, engine(), "workload must be a Workload"),
        (engine()(WORKLOAD.sizing), WORKLOAD, "factory must be a class or function"),
        (lambda sizing: object(), WORKLOAD, "has no 'canary'"),
        (engine(canary=lambda self: None), WORKLOAD, "the engine's canary must be a Canary, got method"),
        (engine(step=lambda self: None), WORKLOAD, r"step\(\) must return whether"),
    ],
)
def test_a_mistake_in_the_wiring_is_named(factory, workload, cause):
    with pytest.raises(ValueError, match=cause):
        run_workload(factory, workload)
