"""What the contract suite needs of an engine. Each engine has one `Driver`, over the rig in its own folder."""

import itertools
import math
import random
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch

from kvcanary.engine import Submit

PAGE = 16  # no engine's pages are larger
POOL_TOKENS = 256
BREAKDOWN = "the canary broke"
FACTORS_OF_V = {"nan_written": math.nan, "wrong_kv_written": -1}


@dataclass(frozen=True)
class Ask:
    name: str
    prompt: list[int]
    new_tokens: int
    salt: str | None = None


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    cached_tokens: int
    failed: bool


def scale_the_next_v(model, token, factor):
    """In the last layer of a Llama that projects Q, K and V at once, for one forward that no graph replays."""
    attention = model.model.layers[-1].self_attn

    def scale(module, arguments, outputs):
        hook.remove()
        projected, _ = outputs
        projected[token, -attention.kv_size :] *= factor

    hook = attention.qkv_proj.register_forward_hook(scale)


class EngineStoppedError(Exception):
    """The engine did not start, or serves no more. The text is what it said."""


class Driver(ABC):
    """A running engine with a tiny Llama, greedy decoding, a prefix cache, and a pool of `POOL_TOKENS`.

    `serve` plants a bug by its name. The bug strikes the request named "victim" once, by the first decode step that
    it shares with another request. Every driver knows these:

    | Bug | What happens |
    |---|---|
    | stray_write | A byte of the victim's prompt changes in the cache |
    | foreign_row | It reads the other request's prefix, which has the same length |
    | wrong_write_slot | Its new token is written to another slot than the table says |
    | wrong_token, wrong_position | The model is given one for it |
    | nan_written, wrong_kv_written | The forward itself stores NaN, or the negative, as its new token's last V |
    | nan_in_the_dummy_slot | NaN lands where padding goes. That is no bug |
    | broken_canary | kvcanary's own code raises `MemoryError(BREAKDOWN)` |
    """

    own_bugs: ClassVar[dict[str, str]]  # more bugs, each with the reason that it must be reported for
    has_abort = True
    has_salts = True
    stray_layers = (1,)  # that an incident names after `stray_write`
    is_a_server = True  # with metrics, for which it counts evictions and gives all its sizes
    decodes_in_graphs = torch.cuda.is_available()
    steps_past_the_end = 0  # that the engine may run before it learns that a request has finished
    refusal = BREAKDOWN  # what kvcanary says of an engine that is started with `unguardable`

    def __init__(self, rig):
        self.rig, self._random = rig, random.Random(0)
        self.seeds = itertools.cycle([1, 2])

    @classmethod
    @abstractmethod
    def running(cls, mode="log", options="", unguardable=False):
        """A context manager that gives a driver. `mode` and `options` are the switch's two variables."""

    @abstractmethod
    def serve(self, *asks, bug=None):
        """Start the requests together, and give each one's `Answer` by its name once kvcanary has had its say."""

    @abstractmethod
    def serve_a_crowd(self, *asks):
        """Admit more of the requests than can finish side by side. Gives the number of preemptions."""

    @abstractmethod
    def hang_up_on(self, ask):
        """Start the request, and cancel it soon after its first token."""

    @abstractmethod
    def serve_with_one_cache_key(self, first, second):
        """Serve requests of these names in turn, while a bug gives the second a hit on the first one's prefix."""

    @abstractmethod
    def load_other_weights(self):
        """Load the weights of the next of `seeds` into the idle engine, and leave its prefix cache as it is."""

    def play(self, workload):
        """Serve a generated workload. A driver that can step its engine also keeps to its timing and cancellations."""
        asks = [
            Ask(f"{request.id}.{sample}", list(request.prompt), request.max_new_tokens, request.salt)
            for request in (event.request for event in workload.events if isinstance(event, Submit))
            for sample in range(request.samples)
        ]
        self.serve(*asks)

    def findings(self):
        """Those since the last call, as (reason, the request's name or None)."""
        return self.rig.findings()

    def events(self, kind):
        return self.rig.events(kind)

    def status(self):
        """The guarded worker's."""
        return self.rig.statuses()[-1]

    def totals(self):
        """The counters of a worker that is guarded."""
        return self.rig.stats()

    def forget(self):
        """Empty the prefix cache, and drop the findings so far."""
        self.rig.forget()

    def failures(self):
        """Why workers have said that they are not guarded."""
        return [event["failure"] for event in self.events("stats") if event.get("failure")]

    def text(self, length):
        return [self._random.randrange(8, 200) for _ in range(length)]

    def pair(self, new_tokens=3):
        """A neighbour and a victim, with prompts of two pages."""
        return [Ask(name, self.text(2 * PAGE), new_tokens) for name in ("neighbour", "victim")]
