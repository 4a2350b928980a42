"""Plain `generate`. Its cache has no pages to keep records of, so each call is checked by recomputation alone.

When a decoding loop ends, and before `generate` returns, its cache is compared with one forward over the same tokens.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from kvcanary import Canary, Violation
from kvcanary.serving.adapter import Survey
from kvcanary.serving.guard import Guard
from kvcanary.serving.recompute import Planner, Rerun, Ticket
from kvcanary.serving.requests import FinishedRequest
from kvcanary.serving.tokens import StandIns

from . import release
from .cold_forward import NotRecomputedError, Prompts, programs_hooks
from .dense_caches import GroupShape, group_shapes, spans_by_row
from .needs import GENERATE, checks_that_are_off
from .release import EMBEDDINGS, ENCODER_MASK, ENCODER_OUTPUTS, DecodingCall
from .reruns import ColdForwardChecker, RerunBatch
from .weights import counted_changes

_MAX_TOKENS = 8192  # in one rerun, unless it has a single row or its rows cannot be parted
_SOME_MEDIA = StandIns(np.empty(0, np.int64), np.empty(0, np.int64))  # no digest is taken, so no position is needed


@dataclass
class Decoding:
    """One run of a decoding loop, as the hooks have seen it so far."""

    call: DecodingCall
    past: int | None  # how many positions its cache came with. None if it came with states, which do not say
    weights: object  # `counted_changes` when it began
    new_tokens: int = 0
    last_arguments: dict[str, Any] = field(default_factory=dict)
    beams: torch.Tensor | None = None  # the tokens of the rows in the cache, which the finished sequences are not

    @classmethod
    def of(cls, call: DecodingCall) -> "Decoding":
        past: int | None = 0
        if (cache := release.cache_in(call.arguments)) is not None:
            past = release.cached_length(cache) or (None if release.holds_a_state(cache) else 0)
        return cls(call, past, counted_changes(call.model))


class _FinishedCall:
    """The rows of one call. The inputs of their new tokens are worked out here, and not taken from the loop."""

    def __init__(self, decoding: Decoding, sequences: torch.Tensor) -> None:
        call = decoding.call
        self._model, self._weights, self._names = call.model, decoding.weights, release.input_names(call.model)
        self._arguments = release.without_cache(call.arguments)
        self.cache = release.cache_in(decoding.last_arguments)
        if obstacle := release.obstacle_in_cache(self.cache) or self._obstacle(decoding):
            raise NotRecomputedError(obstacle)

        self._embeddings = self._arguments.pop(EMBEDDINGS, None)
        if ENCODER_OUTPUTS in self._arguments:
            self._embeddings = None  # they were the encoder's
        prompt, tokens = call.prompt, sequences if decoding.beams is None else decoding.beams
        if self._embeddings is not None:
            prompt = prompt.new_zeros(self._embeddings.shape[:2])
        self._tokens = torch.cat([prompt, tokens[:, call.prompt.shape[1] :]], 1)
        self.prompt_length = prompt.shape[1]
        per_token = [self._arguments[name] for name in self._names.all if name in self._arguments]
        if any(each.shape[-1] != self.prompt_length for each in per_token):
            raise NotRecomputedError("whose prompts are not all among their inputs")
        self.length = self._length_in_cache(decoding)

        mask = self._extended(self.length).get(self._names.mask)
        self.is_real = torch.ones(len(prompt), self.length, dtype=torch.bool, device="cpu")
        if mask is not None:
            self.is_real = mask.cpu() != 0
        self.shapes: Sequence[GroupShape] = ()
        self.recomputer: ColdForwardChecker

    @property
    def has_media(self) -> bool:
        """Whether it has inputs that kvcanary cannot part by row, as it cannot the patches of images."""
        known = (*self._names.all, ENCODER_MASK, ENCODER_OUTPUTS, EMBEDDINGS)
        return any(name not in known and not np.isscalar(value) for name, value in self._arguments.items())

    def has_generated_a_placeholder(self) -> bool:
        """One forward would look for its features. On a GPU, that can fail an assertion that ends the program."""
        generated = self._tokens[:, self.prompt_length : self.length]
        return self.has_media and any((generated == token).any() for token in release.placeholder_tokens(self._model))

    def _obstacle(self, decoding: Decoding) -> str | None:
        if decoding.call.is_in_step_with_others:
            return "of a model that is sharded over processes"
        if decoding.call.prompt.ndim != 2:
            return "whose tokens have several codebooks"
        for name, value in release.without_cache(decoding.last_arguments).items():
            is_changed = isinstance(value, torch.Tensor) and value is not self._arguments.get(name)
            if is_changed and name not in self._names.all:
                return "whose model carries inputs from step to step"
        if decoding.past is None:
            return "that began with a state from elsewhere"
        if decoding.past and release.is_multimodal(self._model):
            return "whose cache may hold the images of an earlier call"
        return None

    def _length_in_cache(self, decoding: Decoding) -> int:
        """The last token is never fed. A loop that looks for the end a step late may have undone that step."""
        fed, held = self.prompt_length + int(decoding.new_tokens) - 1, release.cached_length(self.cache)
        if decoding.past and decoding.past > self.prompt_length:
            raise NotRecomputedError("whose prompts are not all among their inputs")
        length = fed - 1 if held == fed - 1 and held >= self.prompt_length else fed
        if length > self._tokens.shape[1]:
            raise NotRecomputedError("whose tokens are not all among their outputs")
        return length

    def _extended(self, length: int) -> dict[str, Any]:
        """The model's keywords for the first `length` tokens."""
        arguments, names, count = dict(self._arguments), self._names, length - self.prompt_length
        for name in arguments.keys() & set(names.all):
            last = arguments[name][..., -1:]
            new = last.expand(*last.shape[:-1], count)
            if name == names.positions:
                new = new + torch.arange(1, count + 1, device=new.device, dtype=new.dtype)
            elif name not in names.repeated:
                new = torch.full_like(new, name == names.mask)
            arguments[name] = torch.cat([arguments[name], new], -1)
        return arguments

    def batch(self, reruns: Sequence[Rerun], length: int | None = None) -> RerunBatch:
        length, rows = length or self.length, [rerun.request.source for rerun in reruns]
        tokens, arguments, is_real = self._tokens[:, :length], self._extended(length), self.is_real[:, :length]
        if self.has_media:
            return RerunBatch(Prompts(tokens, arguments, self._embeddings), is_real, rows)
        for name, value in arguments.items():
            if name == ENCODER_OUTPUTS:
                arguments[name] = release.encoded_rows(value, lambda hidden: hidden[rows])
            elif isinstance(value, torch.Tensor) and value.shape[-2] > 1:  # positions may have axes before their rows
                arguments[name] = value[..., rows, :]
        embeddings = None if self._embeddings is None else self._embeddings[rows]
        return RerunBatch(Prompts(tokens[rows], arguments, embeddings), is_real[rows], range(len(rows)))

    def excuse(self, rerun: Rerun, with_hooks: bool) -> str | None:
        if counted_changes(self._model) != self._weights:
            return "whose weights changed meanwhile"
        if self.length == self.prompt_length and self._embeddings is None:
            return None
        # The prompt alone, just as the program gave it. In some models a token's KV rightly depends on later tokens.
        prompt = self.batch([rerun], self.prompt_length)
        if (embeddings := prompt.prompts.embeddings) is not None:
            arguments = {**prompt.prompts.arguments, EMBEDDINGS: embeddings}
            prompt = prompt._replace(prompts=Prompts(prompt.prompts.tokens, arguments))
        differs_from_the_whole = partial(self.recomputer.differ, self._model, self, rerun, with_hooks=with_hooks)
        # A fault may make every forward differ, even from another of the same length.
        if differs_from_the_whole(prompt) and not differs_from_the_whole(self.batch([rerun])):
            return "whose prompt's KV is not the same in a longer forward"
        return None


class GenerateAdapter:
    """One for all the models and threads of a process."""

    def __init__(self, guard: Guard) -> None:
        self.guard, self._planner = guard, Planner(guard.settings.recompute)
        # By model. Each has learned how far rounding moves that model's KV.
        self._recomputers: weakref.WeakKeyDictionary[Any, ColdForwardChecker] = weakref.WeakKeyDictionary()
        self._calls = self._forwards = 0

    def survey(self) -> Survey:
        if gap := checks_that_are_off().get(GENERATE):
            return Survey(not_covered=[gap])
        is_off = self.guard.settings.recompute == 0
        return Survey(covered=[] if is_off else ["plain generate(), by computing its cache again"])

    def connect(self, canaries: Sequence[Canary]) -> None:
        """The hooks are on transformers' classes already."""

    def skip(self, rows: int, tokens: int, cause: str) -> None:
        with self.guard.lock:
            for _ in range(rows):
                self._planner.skip(tokens, cause)
            self.guard.recomputed(self._planner.progress())

    def finished(self, decoding: Decoding, sequences: torch.Tensor) -> None:
        with self.guard.lock:
            self._check(decoding, sequences)
            self.guard.poll()

    def _check(self, decoding: Decoding, sequences: torch.Tensor) -> None:
        model = decoding.call.model
        self._calls += 1
        self._forwards += int(decoding.new_tokens)
        try:
            if decoding.past and self.guard.settings.allow_stale_weights:
                raise NotRecomputedError("whose cache may be from old weights")
            call = _FinishedCall(decoding, sequences)
        except NotRecomputedError as error:
            self.skip(len(decoding.call.prompt), sequences.shape[-1], str(error))
            return
        if tickets := self._offer(decoding, call):
            try:
                self._recompute(model, call, tickets)
            except (NotRecomputedError, torch.OutOfMemoryError) as error:
                dropped = self._planner.drop_all(
                    str(error) if isinstance(error, NotRecomputedError) else "for want of memory"
                )
                if recomputer := self._recomputers.get(model):
                    recomputer.forget(dropped)
        self.guard.recomputed(self._planner.progress())

    def _offer(self, decoding: Decoding, call: _FinishedCall) -> dict[int, Ticket]:
        """By row. The planner needs only the number of a request's tokens, so they stay on the device."""
        ends = (decoding.past, call.prompt_length, call.length)
        counts = zip(*(call.is_real[:, :end].sum(1).tolist() for end in ends), strict=True)
        stand_ins, tickets = _SOME_MEDIA if call.has_media else None, {}
        for row, (hit_end, prefill_end, length) in enumerate(counts):
            request = FinishedRequest(
                id=f"call {self._calls - 1}, row {row}",
                tokens=range(length),
                stand_ins=stand_ins,
                hit_end=hit_end,
                prefill_end=prefill_end,
                was_speculated=decoding.call.is_speculated,
                source=row,
            )
            if ticket := self._planner.offer(request, self._forwards):
                tickets[row] = ticket
        return tickets

    def _recompute(self, model: Any, call: _FinishedCall, tickets: dict[int, Ticket]) -> None:
        if obstacle := release.obstacle_in_model(model, call.length):
            raise NotRecomputedError(obstacle)
        if call.has_generated_a_placeholder():
            raise NotRecomputedError("that generated the placeholder of an image or a sound")
        numerics, recomputer = release.numerics(model), self._recomputers.get(model)
        if recomputer is None or recomputer.numerics != numerics:
            recomputer = self._recomputers[model] = ColdForwardChecker(self._planner, numerics)
        layers = release.cached_layers(call.cache)
        call.shapes, call.recomputer = group_shapes(layers), recomputer
        spans = spans_by_row(layers, call.shapes, call.is_real, list(tickets))
        recomputer.keep(list(zip(tickets.values(), spans, strict=True)), programs_hooks(model))
        at_once = len(tickets) if call.has_media else max(1, _MAX_TOKENS // call.length)
        while self._planner:
            recomputer.run(model, call, self._planner.take(at_once * call.length, at_once), self._report)

    def _report(self, violation: Violation) -> None:
        self.guard.found(replace(violation, step=self._forwards))
