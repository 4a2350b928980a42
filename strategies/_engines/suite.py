"""The suite of `kvcanary fuzz --engine`: workloads on a user's scheduler, or on vLLM's or SGLang's."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any

import torch
from hypothesis.errors import InvalidArgument

from kvcanary import CanaryViolation, validation
from kvcanary.engine import SITUATIONS, Coverage, EngineCrash, EngineDriver, Step, Workload, diagnosis_of
from kvcanary.integrations import sglang, vllm
from kvcanary.integrations.loading import with_options

from .._fuzz.shrinking import simpler
from .._fuzz.suite import Cause, FromSeed, Property, Suite, WorkerConfig
from .._fuzz.targets import load_target
from .configured import SglangWorkload, VllmWorkload, options_of
from .simpler import simpler_workloads
from .sources import Seeded, Source
from .watching import Hang, HangTimer, functions_before
from .workloads import Bounds, draw_workload, with_wide_tokens

# Each engine's factory, its type of case, and what it supports.
_BUILT_IN: dict[str, tuple[Any, Any, dict[str, bool]]] = {
    "vllm": (vllm.VllmFactory, VllmWorkload, {"early_stops": True, "in_flight": True}),
    "sglang": (sglang.SglangFactory, SglangWorkload, {"early_stops": True}),
}
_LARGEST_PAGE = 256
# The rarest of the bugs that tests/engine/planted.py plants takes up to about half this many workloads to find.
_ENOUGH_CASES = 2000
# The first engine to be built may have to import or compile a great deal.
_FIRST_BUILD_SECONDS = 120
_ADVICE = "If the cause is a size that the engine does not support, give its bounds in kvcanary_bounds"


class _EngineFailure(AssertionError):
    def __init__(self, message: str, cause: Cause, reached: list[str], forwards: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.cause, self.reached, self.forwards = cause, reached, forwards


class _EngineUnderTest:
    """`wording` has the text under which a campaign counts each situation."""

    def __init__(self, factory: Any, wording: Mapping[str, str]) -> None:
        self._factory, self.wording, self._timer = factory, wording, HangTimer()

    def check(self, case: Workload | VllmWorkload | SglangWorkload, device: object = None) -> list[str]:
        if isinstance(case, Workload):
            factory, workload = self._factory, case
        else:
            factory, workload = with_options(self._factory, **options_of(case)), case.workload
        coverage, driver = Coverage(), None
        try:
            with self._timer.running(), closing(driver := EngineDriver(factory, workload.sizing, coverage)):
                driver.play(workload.events)
        except Hang as hang:
            raise _EngineFailure(str(hang), (f"hang in {hang.function}",), self._reached_by(driver)) from None
        except (CanaryViolation, EngineCrash, ValueError) as error:
            diagnosis = diagnosis_of(error)
            raise _EngineFailure(str(error), diagnosis.cause, self._reached_by(driver), diagnosis.forwards) from None
        return [self.wording[name] for name in coverage.reached]

    def _reached_by(self, failed: EngineDriver | None) -> list[str]:
        return [self.wording[name] for name in failed.reached()] if failed else []

    def explain(self, case: Any) -> str:
        try:
            self.check(case)
        except _EngineFailure as finding:
            forwards = finding.forwards
        else:
            return "\nThe same workload passed when it was run again: the engine is not deterministic."
        lines = functions_before(forwards, partial(self.check, case)) if forwards else []
        return "\n  ".join(["\nThe engine's functions that ran where it probably went wrong:", *lines]) if lines else ""


def _cause(error: Exception) -> Cause:
    return error.cause if isinstance(error, _EngineFailure) else (type(error).__name__,)


def _simpler(case: Workload | VllmWorkload | SglangWorkload, bounds: Bounds) -> Iterator[Any]:
    if isinstance(case, Workload):
        yield from simpler_workloads(case, bounds)
        return
    usual = options_of(type(case)(case.workload))
    for name, value in options_of(case).items():
        if value != usual[name]:
            for option in (usual[name], *simpler(value)):
                with suppress(ValueError):
                    yield replace(case, **{name: option})
    yield from (replace(case, workload=each) for each in simpler_workloads(case.workload, bounds))


def _bounds(declared: object) -> Bounds:
    """Beyond `workloads`' defaults: large pages, with prompts and chunks to fill them."""
    if not isinstance(declared, Mapping):
        raise validation.error(f"kvcanary_bounds must be a dict of workloads' arguments, got {type(declared).__name__}")
    least = declared.get("min_page_size")
    largest = max(_LARGEST_PAGE, least) if isinstance(least, int) else _LARGEST_PAGE
    try:
        bounds = Bounds.of({"max_page_size": largest, "max_prompt_len": None, "max_chunk_size": None, **declared})
    except InvalidArgument as error:
        raise validation.error(f"kvcanary_bounds: {error}") from None
    if not bounds.max_requests:
        raise validation.error("kvcanary_bounds: with max_requests=0, nothing would be checked")
    return bounds


def _try_building(target: str, factory: Any, bounds: Bounds) -> None:
    """An engine that cannot be built, or lacks part of the protocol, is a mistake in the set-up and no finding."""
    sizings = [draw_workload(bounds, Seeded(Random(seed))).sizing for seed in range(8)]
    try:
        with HangTimer(_FIRST_BUILD_SECONDS).running():
            driver = EngineDriver(factory, min(sizings, key=lambda sizing: sizing.page_size))
        has_launch = getattr(driver.engine, "launch", None) is not None
        try:
            with suppress(CanaryViolation, EngineCrash, Hang), HangTimer().running():  # which the search will report
                driver.apply(Step())
        finally:
            with HangTimer().running():
                driver.close_quietly()
    except EngineCrash as crash:
        raise ValueError(f"{crash}\n{_ADVICE}.") from None
    except Hang as hang:
        raise ValueError(str(hang)) from None
    if bounds.in_flight and not has_launch:
        raise validation.error(f"the kvcanary_bounds of {target} have in_flight, and the engine has no 'launch'")


def engine_suite(config: WorkerConfig, device: torch.device) -> Suite:
    target = config.target or ""
    if target in _BUILT_IN:
        make_factory, case_type, declared = _BUILT_IN[target]
        try:
            subject = _EngineUnderTest(make_factory(), {name: name for name in SITUATIONS})
        except ImportError as error:
            raise ValueError(str(error)) from None
        logging.getLogger(target).setLevel(logging.ERROR)  # or each tiny sizing would get advice on performance
        name, bounds = f"{target} workloads", _bounds(declared)
    else:
        factory, case_type = load_target(target), None
        declared = getattr(factory, "kvcanary_bounds", {})
        name, bounds, subject = "workloads", _bounds(declared), _EngineUnderTest(factory, SITUATIONS)
        _try_building(target, factory, bounds)
    if config.given and (saved_for := config.given[-1].property_name) != name:
        if saved_for != "workloads":
            engine = saved_for.removesuffix(" workloads")
            raise validation.error(f"this case holds one engine's options: replay it with --engine {engine}")
        name = saved_for  # a plain workload runs on any engine

    def make(source: Source) -> Any:
        workload = draw_workload(bounds, source)
        if "vocab_size" not in declared and source.integer(0, 7) == 7:
            workload = with_wide_tokens(workload)
        return case_type.around(workload, source) if case_type else workload

    tested = Property(
        name,
        FromSeed(lambda random: make(Seeded(random))),
        subject.check,
        1,
        cause=_cause,
        simpler=partial(_simpler, bounds=bounds),
        explain=subject.explain,
    )
    return Suite(
        [tested], f"the engine {target}", list(subject.wording.values()), goes_on=True, enough_cases=_ENOUGH_CASES
    )
