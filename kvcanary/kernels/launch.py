"""Compiles kernels ahead of use and launches them with little host work; or runs them in Triton's interpreter.

Triton's own launcher specialises on argument values, which costs tens of microseconds a launch and compiles again when
a size becomes 1 or a multiple of 16. Here a kernel's signature comes from its annotations, and is all that it is
compiled for.
"""

import ast
import functools
import hashlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, get_args

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from . import const

INTERPRETED: bool = triton.knobs.runtime.interpret
if INTERPRETED:  # a worker on a GPU has no use for it, and it leans on more of Triton's internals
    from .cpu import interpreter

VERSION: str = triton.__version__  # on ROCm, the distribution has another name
# Any other release gets Triton's public launcher, and must pass a trial before a canary uses it.
TESTED = VERSION.split(".")[:2] in (["3", minor] for minor in "6789")

# launch(programs, stream, *arguments)
Launcher = Callable[..., None]


def obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot run on `device` in this process, if they cannot."""
    if INTERPRETED and device.type != "cpu":
        return "TRITON_INTERPRET is set, and the interpreter needs CPU tensors"
    if not INTERPRETED and device.type != "cuda":
        return "without a GPU, set TRITON_INTERPRET=1 before Triton is imported"
    return None


class _AnnotatedFunction(triton.JITFunction):
    """Triton evaluates annotations as device code. Hide all but `tl.constexpr` from it, so kernels can have them."""

    def parse(self) -> ast.Module:
        tree = super().parse()
        definition = tree.body[0]
        definition.returns = None
        for parameter in definition.args.args:
            if ast.unparse(parameter.annotation) != "tl.constexpr":
                parameter.annotation = None
        return tree


def jit(function: Callable[..., Any]) -> Any:
    """`triton.jit` for a function that kernels call."""
    return interpreter.device_function(function) if INTERPRETED else _AnnotatedFunction(function)


def _type_of(annotation: Any) -> Any:
    if annotation is tl.constexpr:
        return "constexpr"
    if hasattr(annotation, "_fields"):
        return annotation(*map(_type_of, annotation.__annotations__.values()))
    return get_args(annotation)[1]


class Kernel:
    """Decorates a kernel. Its `tl.constexpr` parameters come last."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.signature = {name: _type_of(kind) for name, kind in function.__annotations__.items() if name != "return"}
        self.function = triton.jit(function) if INTERPRETED else _AnnotatedFunction(function)

    def variant(self, *, num_warps: int = 4, max_registers: int | None = None, **constants: int) -> "Variant":
        return Variant(self, num_warps, max_registers, tuple(constants.items()))


class _KernelSource(ASTSource):
    """These two parse Python, one thread at a time: in Python 3.11 and 3.12, two parses at once can crash."""

    _parsing = threading.RLock()

    def hash(self) -> str:
        """Triton's cache key misses constants that are reached through a module, so add them."""
        values = [(name, value.value) for name, value in vars(const).items() if isinstance(value, tl.constexpr)]
        with self._parsing:
            return hashlib.sha256(f"{super().hash()}{values}".encode()).hexdigest()

    def make_ir(self, *arguments: Any, **keywords: Any) -> Any:
        with self._parsing:
            return super().make_ir(*arguments, **keywords)


_hashing = threading.Lock()


def _hash_triton_once() -> None:
    """Each cache key has a hash of Triton's whole library, which threads that begin together would each work out."""
    if TESTED:
        with _hashing:
            triton.runtime.cache.triton_key()


@dataclass(frozen=True)
class Variant:
    kernel: Kernel
    num_warps: int
    max_registers: int | None
    constants: tuple[tuple[str, int], ...]

    def constants_for(self, target: GPUTarget | None) -> dict[str, int]:
        """In the order of the parameters. OVERLAP is turned off where the GPU cannot do it."""
        values = dict(self.constants)
        if not (target is not None and target.backend == "cuda" and target.arch >= 90):
            values["OVERLAP"] = False
        return {name: values[name] for name, kind in self.kernel.signature.items() if kind == "constexpr"}

    def compile(self, target: GPUTarget) -> Any:
        """Needs no GPU."""
        constants = self.constants_for(target)
        options: dict[str, Any] = {"num_warps": self.num_warps}
        if target.backend == "cuda":
            options |= {"maxnreg": self.max_registers, "launch_pdl": constants.get("OVERLAP", False)}
        _hash_triton_once()
        return triton.compile(_KernelSource(self.kernel.function, self.kernel.signature, constants), target, options)


_loaded: dict[tuple[Variant, torch.device], Launcher] = {}
_binaries: list[Any] = []  # Triton unloads a kernel from the GPU when its object goes


def load(variants: Sequence[Variant], device: torch.device) -> list[Launcher]:
    """A launcher for each variant. What this process has not yet compiled is compiled now, in parallel."""
    missing = [variant for variant in variants if (variant, device) not in _loaded]
    if missing and INTERPRETED:
        for variant in missing:
            kernel, constants = variant.kernel, variant.constants_for(None)
            _loaded[variant, device] = interpreter.launcher(kernel.function, kernel.signature, constants)
    elif missing:
        with torch.cuda.device(device), ThreadPoolExecutor() as threads:
            target = triton.runtime.driver.active.get_current_target()
            compiling = {threads.submit(variant.compile, target): variant for variant in missing}
            # Triton 3.6 runs a C compiler for each launcher, so those are made while the slowest kernels still compile.
            for finished in as_completed(compiling):
                variant = compiling[finished]
                constants_in_order = tuple(variant.constants_for(target).values())
                _loaded[variant, device] = _launcher(finished.result(), constants_in_order, device)
    return [_loaded[variant, device] for variant in variants]


def _launcher(compiled: Any, constants: tuple[int, ...], device: torch.device) -> Launcher:
    _binaries.append(compiled)
    if TESTED:
        run = compiled.run  # loads the binary onto the current device
        # No launch metadata, and no profiler hooks before or after: they cost more than the launch does.
        fixed = (compiled.function, compiled.packed_metadata, None, None, None)

        def launch(programs: int, stream: int, *arguments: Any) -> None:
            run(programs, 1, 1, stream, *fixed, *arguments, *constants)

    else:
        compiled[1, 1, 1]  # loads it too

        def launch(programs: int, stream: int, *arguments: Any) -> None:
            compiled[programs, 1, 1](*arguments, *constants, stream=stream)

    def launch_on_its_gpu(*arguments: Any) -> None:
        with nullcontext() if torch.cuda.current_device() == device.index else torch.cuda.device(device):
            launch(*arguments)

    return launch_on_its_gpu if torch.cuda.device_count() > 1 else launch


def stream_getter(device: torch.device) -> Callable[[], int]:
    """A cheap function that gives the handle of the device's current stream."""
    if INTERPRETED:
        return lambda: 0
    return functools.partial(triton.runtime.driver.active.get_current_stream, device.index)
