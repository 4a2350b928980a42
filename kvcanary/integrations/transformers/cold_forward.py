"""One forward from nothing, of which the program sees nothing.

It runs on a shadow of the model: new modules around the same weights. So what a forward leaves on its modules stays
there, and the program's own hooks can be left out. It draws no random number, and compiles nothing.
"""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import MethodType
from typing import Any

import psutil
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from . import release

_RANDOM = {"rand", "rand_like", "randn", "randn_like", "randint", "randperm", "multinomial", "gumbel_softmax"}
_RANDOM |= {"normal", "normal_", "uniform_", "bernoulli", "bernoulli_", "exponential_"}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class _CompilerOff:
    """torch's choice not to compile holds for the whole process, so one rerun at a time makes it and takes it back."""

    def __init__(self) -> None:
        self._lock, self._stance = threading.Lock(), ExitStack()
        os.register_at_fork(after_in_child=self._forget_the_parents_rerun)

    @contextmanager
    def during_a_rerun(self) -> Iterator[None]:
        with self._lock, self._stance:
            self._stance.enter_context(torch.compiler.set_stance("force_eager"))
            yield

    def _forget_the_parents_rerun(self) -> None:
        self._lock = threading.Lock()
        self._stance.close()


_compiler_off = _CompilerOff()


class NotRecomputedError(Exception):
    """Its text follows a count of requests, as in "3 with dropout"."""


@dataclass(frozen=True)
class Prompts:
    """All the inputs of a forward over whole requests, one to a row.

    Attributes:
        tokens: `[rows, length]`, with any padding.
        arguments: The model's other keywords.
        embeddings: What stands in for the first tokens' own embeddings, if the prompts were given that way.
    """

    tokens: torch.Tensor
    arguments: Mapping[str, Any]
    embeddings: torch.Tensor | None = None


def cold_forward(model: Any, prompts: Prompts, *, with_hooks: bool, nudge: float = 0, state_bytes: int = 0) -> Any:
    """Returns the new cache. Raises `NotRecomputedError` if the forward cannot run, or cannot run unseen.

    Args:
        with_hooks: Whether the program's forward hooks on the model's modules run.
        nudge: Each number that enters the layers is moved up or down by this share, as rounding would.
        state_bytes: The size of one row's largest recurrent state, of which a scan may keep several for each token.
    """
    rows, length = prompts.tokens.shape
    if 2 * rows * (release.forward_bytes(model, length) + 4 * state_bytes * length) > _free_bytes(model.device):
        raise NotRecomputedError("for want of memory")
    shadow, watch = _shadow_of(model, with_hooks, {}), _WatchedOperations(nudge)
    prompts = _nudged_inputs(prompts, nudge) if nudge else prompts
    if prompts.embeddings is not None:
        release.embedding_of(shadow).register_forward_hook(_starting_with(prompts.embeddings))
    try:
        with _compiler_off.during_a_rerun(), torch.no_grad(), watch:
            cache = release.forward_from_nothing(shadow, prompts.tokens, prompts.arguments)
    except NotRecomputedError:
        raise
    except torch.OutOfMemoryError:
        raise NotRecomputedError("for want of memory") from None
    except Exception as error:  # Its text is left out, since it may quote the tokens.
        raise NotRecomputedError(f"whose rerun raised {type(error).__name__}") from error
    if nudge and not watch.has_nudged:
        raise NotRecomputedError("whose rounding cannot be measured")
    return cache


def programs_hooks(model: torch.nn.Module) -> frozenset[int]:
    """The forward hooks that the program has put on the model, by the numbers of their handles."""
    hooks = (each for module in model.modules() for name in _HOOKS for each in vars(module)[name].items())
    return frozenset(number for number, hook in hooks if not _is_the_models_own(hook))


def _is_the_models_own(hook: object) -> bool:
    """transformers collects hidden states with hooks, and a model of images reads those of its encoder."""
    return str(getattr(hook, "__module__", "")).startswith(("transformers.", "torch."))


def _shadow_of(module: Any, with_hooks: bool, made: dict[int, Any]) -> Any:
    """`made` keeps a module that is used in two places one module."""
    if module is None or isinstance(module, torch.jit.ScriptModule):
        return module
    if id(module) in made:
        return made[id(module)]
    shadow = made[id(module)] = object.__new__(type(module))
    fields = vars(shadow)
    fields.update(vars(module))
    fields.pop("_compiled_call_impl", None)
    if "config" in fields:
        fields["config"] = release.with_plain_attention(fields["config"])
    if forward := fields.get("forward"):  # the program has replaced it, perhaps with a compiled one
        while hasattr(forward, "_torchdynamo_orig_callable"):
            forward = forward._torchdynamo_orig_callable
        if isinstance(forward, MethodType) and forward.__self__ is module:
            fields["forward"] = MethodType(forward.__func__, shadow)
    for name in _HOOKS:
        fields[name] = OrderedDict(
            (key, hook) for key, hook in fields[name].items() if with_hooks or _is_the_models_own(hook)
        )
    fields["_buffers"] = module._buffers.copy()
    fields["_modules"] = {name: _shadow_of(child, with_hooks, made) for name, child in module._modules.items()}
    return shadow


def _starting_with(embeddings: torch.Tensor) -> Callable[..., torch.Tensor]:
    def replace_the_start(module: torch.nn.Module, arguments: Any, own: torch.Tensor) -> torch.Tensor:
        return torch.cat([embeddings.to(own), own[:, embeddings.shape[1] :]], 1)

    return replace_the_start


class _WatchedOperations(TorchFunctionMode):
    """Stops this thread before it draws a random number, and nudges each embedding.

    To put the generator's state back afterwards would also undo what other threads had drawn meanwhile.
    """

    def __init__(self, nudge: float) -> None:
        super().__init__()
        self._nudge, self.has_nudged = nudge, False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        drops = "dropout" in name and kwargs.get("training", True) and kwargs.get("p", 1)
        if name in _RANDOM or drops or kwargs.get("dropout_p"):
            raise NotRecomputedError("whose forward draws random numbers, as dropout does in training mode")
        result = function(*args, **kwargs)
        if self._nudge and function is functional.embedding:
            self.has_nudged = True
            return _nudged(result, self._nudge)
        return result


def _nudged(values: torch.Tensor, share: float) -> torch.Tensor:
    """The signs are a fixed pattern, so no generator is used."""
    columns = torch.arange(values.shape[-1], device=values.device)
    return (values.float() * (1 + share * (columns * 1.618).sin().sign())).to(values.dtype)


def _nudged_inputs(prompts: Prompts, share: float) -> Prompts:
    """Those that pass through no embedding."""
    arguments = dict(prompts.arguments)
    if encoded := arguments.get(release.ENCODER_OUTPUTS):
        arguments[release.ENCODER_OUTPUTS] = release.encoded_rows(encoded, lambda hidden: _nudged(hidden, share))
    embeddings = None if prompts.embeddings is None else _nudged(prompts.embeddings, share)
    return replace(prompts, arguments=arguments, embeddings=embeddings)


def _free_bytes(device: torch.device) -> int:
    """On a CPU, too large a forward raises nothing: the system kills the program."""
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # there is no container, or its limit is "max"
        free = min(free, int(_CONTAINER_LIMIT.read_text()) - psutil.Process().memory_info().rss)
    return free
