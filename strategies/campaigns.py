"""What the command line and the pytest plugin use of the harness. It is no part of the public interface."""

from typing import Any

from kvcanary import Batch, Canary

from . import _journal as journal
from ._engines.suite import engine_suite
from ._forward.batch_case import BatchCase
from ._forward.faults import FaultCase
from ._forward.kv_layouts import KVLayout
from ._forward.lifetimes import LifetimeCase
from ._forward.memory import Guards
from ._forward.steps import StepCase, layout_step
from ._forward.wide import Calls, WideCase
from ._fuzz.campaign import Campaign
from ._fuzz.results import Results
from ._fuzz.suite import Cause, Failure, SuiteMaker, Trial, WorkerConfig
from ._kernels.suites import attention_suite, kv_write_suite
from ._saved.codec import encode
from ._saved.files import CASE_TYPES, decode_case, dumps, read_file, save_finding
from ._selftest.oracles.differential import CPU
from ._selftest.properties import own_suite


def damaged_batch(case: Any) -> Batch | None:
    """The batch that a case steps with, to be drawn; None if it has none."""
    if isinstance(case, FaultCase):
        return case.build(backend="reference").batch
    if isinstance(case, WideCase):
        stage = case.stage(CPU)
        with Guards(lambda start, end: None).in_use():  # which leave a far pool's records untouched
            case.plant(stage, Calls(Canary(**stage.options, backend="reference")))
        return stage.batch
    if isinstance(case, KVLayout):
        case = layout_step(case)
    if isinstance(case, StepCase):
        stage = case.stage(CPU)
        stage.options["mode"] = "none"
        canary = Canary(**stage.options)
        for garbage in case.garbage:
            garbage.apply(stage, canary)
        return stage.batch
    if isinstance(case, LifetimeCase):
        return case.stage(CPU).batch
    return case.build().batch if isinstance(case, BatchCase) else None
