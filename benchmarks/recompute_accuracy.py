"""How often recomputation is wrong, with real weights: python benchmarks/recompute_accuracy.py vllm MODEL.

Every request is recomputed. By default the engine is healthy, and each violation is a false alarm. With --foreign,
each request hits a cached prefix in which one page is another request's, and the checks of KV bytes are off.
"""

import argparse
import itertools
import json
import math
import os
import pydoc_data.topics
import random
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from kvcanary.serving import status_files
from kvcanary.serving.recompute import Auditor, Span, Ticket

PAGE, ROUND = 16, 256
_LARGEST_PAGE = 64  # of an engine, which caches whole pages only
_DONOR = "donor-"  # begins the id of a request whose cached KV is spoilt once it has ended
_OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "SGLANG_HOST_IP": "127.0.0.1"}


class Prompt(NamedTuple):
    id: str
    tokens: list[int]
    new_tokens: int
    temperature: float = 0


class Traffic:
    """Prose, which a model finds easy, and recitals of random words, for which it must read every slot."""

    def __init__(self, model: Path, seed: int) -> None:
        tokenizer, self._random = Tokenizer.from_file(str(model / "tokenizer.json")), random.Random(seed)
        self._prose = tokenizer.encode(" ".join(" ".join(pydoc_data.topics.topics.values()).split())).ids
        self._words = sorted(n for word, n in tokenizer.get_vocab().items() if re.fullmatch(r"\W?Ġ[a-z]{4,}", word))
        self._numbers = itertools.count()

    def text(self, length: int) -> list[int]:
        if self._random.random() < 0.5:
            start = self._random.randrange(len(self._prose) - length)
            return self._prose[start : start + length]
        words = self._random.choices(self._words, k=length - length // 8)
        return words + words[: length // 8]

    def healthy(self, longest: int, earlier: Sequence[Prompt]) -> Prompt:
        """One in twenty is long, and a third begin as an earlier one did."""
        is_long = self._random.random() < 0.05
        tokens = self.text(self._between(longest // 8, longest) if is_long else self._between(1, longest // 8))
        if earlier and self._random.random() < 1 / 3:
            shared = self._random.choice(earlier).tokens
            tokens = (shared[: self._random.randint(1, len(shared))] + tokens)[:longest]
        return Prompt(str(next(self._numbers)), tokens, self._between(1, 256), self._random.choice([0, 1]))

    def donor(self) -> Prompt:
        """It begins with a page of its own, so that no two share a cached prefix."""
        tokens = self._random.choices(self._words, k=PAGE) + self.text(self._between(4 * PAGE, 1024))
        return Prompt(f"{_DONOR}{next(self._numbers)}", tokens, 1)

    def _between(self, least: int, most: int) -> int:
        return round(math.exp(self._random.uniform(math.log(least), math.log(most))))


class Vllm:
    def __init__(self, model: Path, longest: int, options: dict[str, Any]) -> None:
        from vllm import LLM

        usual = {"skip_tokenizer_init": True, "max_model_len": longest + 192, "max_num_seqs": ROUND}
        self._engine = LLM(str(model), **usual | options).llm_engine

    def serve(self, prompts: Sequence[Prompt]) -> None:
        from vllm import SamplingParams

        for each in prompts:
            limit = min(each.new_tokens, self._engine.model_config.max_model_len - len(each.tokens))
            sampling = SamplingParams(temperature=each.temperature, max_tokens=limit, ignore_eos=True, detokenize=False)
            self._engine.add_request(each.id, {"prompt_token_ids": each.tokens}, sampling)
        while self._engine.has_unfinished_requests():
            self._engine.step()

    def close(self) -> None:
        self._engine.engine_core.shutdown()


class Sglang:
    def __init__(self, model: Path, longest: int, options: dict[str, Any]) -> None:
        from sglang.srt.entrypoints.engine import Engine

        usual = {"skip_tokenizer_init": True, "context_length": longest + 192, "max_running_requests": ROUND}
        self._engine, self._room = Engine(model_path=str(model), host="127.0.0.1", **usual | options), longest + 160

    def serve(self, prompts: Sequence[Prompt]) -> None:
        sampling = [
            {"temperature": temperature, "max_new_tokens": min(new, self._room - len(tokens)), "ignore_eos": True}
            for _, tokens, new, temperature in prompts
        ]
        ids, tokens = [each.id for each in prompts], [each.tokens for each in prompts]
        self._engine.generate(rid=ids, input_ids=tokens, sampling_params=sampling)

    def close(self) -> None:
        self._engine.shutdown()


def spoil_donors(keep: Any) -> Any:
    """As a donor ends, one of its pages gets what the donor before it had there. The first is the only one spared."""
    rng, last_pages = random.Random(0), list[Any]()

    def keep_and_spoil(auditor: Auditor, requests: Sequence[tuple[Ticket, Sequence[Span]]]) -> None:
        keep(auditor, requests)
        for ticket, spans in requests:
            if Ticket(*ticket).request_id.startswith(_DONOR):
                span = next(each for each in spans if not each.group.is_state)
                start = PAGE * rng.randrange(len(span.slots) // _LARGEST_PAGE * _LARGEST_PAGE // PAGE)
                slots, views = span.slots[start : start + PAGE].long(), [view for _, view in span.group.views]
                own = [view.read(slots) for view in views]
                for view, foreign in zip(views, last_pages, strict=False):
                    view.write(slots, foreign)
                last_pages[:] = own

    return keep_and_spoil


# An engine's workers import this file again, and must have the patch too.
Auditor.keep = spoil_donors(Auditor.keep)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["vllm", "sglang"])
    parser.add_argument("model", type=Path, help="a folder, with its tokenizer.json")
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no round of requests after this long")
    parser.add_argument("--longest", type=int, default=8000, help="prompt, in tokens")
    parser.add_argument("--foreign", action="store_true", help="count foreign pages that are found")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--options", type=json.loads, default={}, metavar="JSON", help="more of the engine's options")
    arguments = parser.parse_args()
    blind = ",kv_audit_bytes=0,exit_audit=0,sweep_bytes=0" if arguments.foreign else ""
    os.environ |= _OFFLINE | {"KVCANARY": "log", "KVCANARY_OPTIONS": "recompute=1" + blind}
    folder, traffic = status_files.folder(), Traffic(arguments.model, arguments.seed)
    engine = {"vllm": Vllm, "sglang": Sglang}[arguments.engine](arguments.model, arguments.longest, arguments.options)
    if arguments.foreign:
        engine.serve([traffic.donor()])
    served, began, prompts = 0, time.monotonic(), list[Prompt]()
    while served < arguments.requests and time.monotonic() - began < arguments.seconds:
        if arguments.foreign:
            engine.serve(donors := [traffic.donor() for _ in range(ROUND // 4)])
            prompts = [Prompt(f"reader of {each.id}", each.tokens + traffic.text(8), 16) for each in donors]
        else:
            prompts = [traffic.healthy(arguments.longest, prompts) for _ in range(ROUND)]
        engine.serve(prompts)
        served += len(prompts)
    engine.close()
    (worker,) = status_files.statuses(folder)
    result = {"foreign pages" if arguments.foreign else "healthy requests": served}
    result |= {"seconds": round(time.monotonic() - began), "failure": worker.failure}
    result |= {name: count for name, count in worker.stats.items() if "recomputed" in name}
    result |= {"not recomputed": worker.not_recomputed, "violations": {k: n for k, n in worker.reasons.items() if n}}
    print(json.dumps(result), *worker.violations, sep="\n")


if __name__ == "__main__":
    main()
