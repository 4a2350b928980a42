"""What `kvcanary fuzz --attention` and `--kv-write` search."""

from collections.abc import Callable
from functools import cache

import torch

from kvcanary import environment, validation

from .._fuzz.suite import Property, Suite, Unchecked, WorkerConfig, cause_of
from .._fuzz.targets import load_target
from .calling import CannotRun, WrongResult, takes
from .case import KernelCase, has_trees
from .reads import probe_attention
from .space import Space, plainest_like, reached_by
from .writes import probe_kv_write

# A case may have to wait for a compiler, or for Triton's interpreter.
_PATIENCE_ON_A_GPU, _PATIENCE_ON_A_CPU = 180, 600


def _brief(error: Exception) -> str:
    lines = str(error).removeprefix("kv-canary: ").strip().splitlines() or [""]
    return lines[0][:200]


def _may_be_a_refusal(error: Exception) -> bool:
    slips = IndexError | NameError | AttributeError | ArithmeticError
    return not isinstance(error, slips | WrongResult | torch.OutOfMemoryError | CannotRun)


def _cause(error: Exception) -> tuple[str, ...]:
    return (f"the probe {error.probe}",) if isinstance(error, WrongResult) else cause_of(error)


def _suite(name: str, probe: Callable[..., dict[str, str | None]], job: WorkerConfig, device: torch.device) -> Suite:
    if not callable(kernel := load_target(job.target or "")):
        raise validation.error(f"{job.target!r} must be a function, got {type(kernel).__name__}")
    space, replaying = Space(kernel, probe is probe_attention, device, job.seed), job.replaying

    @cache
    def refuses(case: KernelCase) -> bool:
        try:
            probe(kernel, case, device)
        except Exception as error:
            return _may_be_a_refusal(error)
        return False

    def check(case: KernelCase, device: torch.device) -> list[str]:
        if not replaying and not space.holds(case):
            raise Unchecked("a case that the kernel is not for")
        if probe is probe_attention and has_trees(case.batch) and not takes(kernel, "parents"):
            raise Unchecked("a draft tree, for a kernel that has no parameter `parents`")
        try:
            outcomes = probe(kernel, case, device)
        except CannotRun as error:
            raise Unchecked(f"cases that cannot be run here ({_brief(error)})") from None
        except Exception as error:
            if isinstance(error, NotImplementedError) or (
                _may_be_a_refusal(error)
                and not environment.cuda_context_lost()
                and refuses(plainest_like(case))
                and not space.contradicts_its_declaration(case, refuses)
            ):
                raise Unchecked(f"cases that the kernel refused ({type(error).__name__}: {_brief(error)})") from None
            raise
        if not (passed := [f"the probe {each}" for each, obstacle in outcomes.items() if obstacle is None]):
            raise Unchecked(
                f"cases in which no probe could run ({', '.join(map(str, outcomes.values())) or 'no token'})"
            )
        return reached_by(case) + passed

    on_a_gpu = device.type == "cuda"
    return Suite(
        [Property(name, space.cases, check, 2, planned=space.planned, cause=_cause)],
        f"{job.target} on {torch.cuda.get_device_name(device) if on_a_gpu else 'the CPU'}",
        space.goals(),
        goes_on=True,
        patience=_PATIENCE_ON_A_GPU if on_a_gpu else _PATIENCE_ON_A_CPU,
    )


def attention_suite(job: WorkerConfig, device: torch.device) -> Suite:
    return _suite("attention", probe_attention, job, device)


def kv_write_suite(job: WorkerConfig, device: torch.device) -> Suite:
    return _suite("kv writes", probe_kv_write, job, device)
