"""What the switch costs a live vLLM: python benchmarks/live_vllm.py 8b (or 1b). It needs a GPU.

One engine, with dummy weights, takes turns with kvcanary's hooks on and off. Two engines would
differ by more than the canary costs. A hook that is off only passes its call through. Recomputation's opening
allowance is left out, since a server spends it in its first minute. Each timing waits for the reruns that it earns.
"""

import argparse
import functools
import gc
import json
import math
import os
import random
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

from intervals import loss_in_pairs

from kvcanary.serving import status_files

_LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16", "vocab_size": 128256}
_LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 4096}
MODELS = {
    "8b": _LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "1b": _LLAMA
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
}
_GRAPHS = {"cudagraph_capture_sizes": [1, 2, 4, 8, 16, 32, 64, 128, 192, 256]}
# The pools just hold the loads, so that the engine can start beside others.
_OPTIONS = {
    "8b": {"kv_cache_memory_bytes": 9 << 30, "gpu_memory_utilization": 0.3}
    | {"compilation_config": _GRAPHS | {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}},
    "1b": {"kv_cache_memory_bytes": 3 << 30, "gpu_memory_utilization": 0.1, "compilation_config": _GRAPHS},
}
LOADS = [(1, 128, 128), (64, 512, 128), (256, 128, 128)]  # requests, prompt tokens, new tokens
FIRST_REQUESTS = 20  # before which an idle engine's weights are sampled every time. A server is soon past those
OFF, DEFAULT, NO_RERUNS, EVERY_REQUEST = "unguarded", "by default", "with recompute=0", "with recompute=1"
_SHARES = {OFF: None, DEFAULT: None, NO_RERUNS: 0, EVERY_REQUEST: 1}


class Controls:
    """vLLM adds these methods to its worker, which shares a process with the scheduler."""

    kvcanary: Any

    def take_side(self, side: str) -> None:
        from kvcanary.serving.patches import ReportingPatches
        from kvcanary.serving.recompute import Planner
        from kvcanary.serving.weights import IdleLooks

        if not hasattr(self, "hooks"):
            gc.unfreeze()  # vLLM's start-up hides its objects from the collector
            self.hooks = [each for each in gc.get_objects() if type(each) is ReportingPatches]
            (self.planner,) = [each for each in gc.get_objects() if type(each) is Planner]
            (self.looks,) = [each for each in gc.get_objects() if type(each) is IdleLooks]
            self.planner._opening_left, self.side, self.credits = 0, DEFAULT, {}
            gc.freeze()
        self.kvcanary.guard.reset()
        for patches in self.hooks:
            patches.active = side != OFF
        # Only the default side samples the weights after idling, and only its own time earns it the next sample.
        if self.side == DEFAULT:
            self.next_look_in = self.looks._next - time.monotonic()
        self.looks._next = time.monotonic() + self.next_look_in if side == DEFAULT else math.inf
        self.credits[self.side], self.side = self.planner._credit, side
        self.planner._share, self.planner._credit = _SHARES[side], self.credits.get(side, 0)

    def waiting_reruns(self) -> int:
        return len(self.planner)

    def time_hooks(self, on: bool) -> None:
        """From now on, note each step's time in hooks, less that in the engine's calls. If not `on`, leave them out."""
        self.spent, self.timers = [0.0], ExitStack()
        for owner, name, _, wrapper in (each for patches in self.hooks for each in patches._replaced):
            engines = wrapper.__closure__[wrapper.__code__.co_freevars.index("original")]
            self.timers.callback(setattr, engines, "cell_contents", engines.cell_contents)
            engines.cell_contents = inner = _timed(engines.cell_contents, self.spent, -1, False)
            outer = _timed(wrapper if on else inner, self.spent, 1, name == "schedule")
            self.timers.enter_context(patch.object(owner, name, outer))

    def stop_timing(self) -> list[float]:
        """The seconds of each step."""
        self.timers.close()
        return self.spent


def _timed(function: Any, spent: list[float], sign: int, begins_a_step: bool) -> Any:
    def run(*args: Any, **kwargs: Any) -> Any:
        if begins_a_step:
            spent.append(0.0)
        began = time.perf_counter()
        result = function(*args, **kwargs)
        took = time.perf_counter() - began
        spent[-1] += sign * took
        return result

    return functools.update_wrapper(run, function)  # vLLM reads the signatures of some


def build(model: str, controls: str = "live_vllm.Controls") -> Any:
    os.environ |= {"KVCANARY": "log", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
    from vllm import LLM, SamplingParams

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODELS[model]))
        fixed = {"load_format": "dummy", "skip_tokenizer_init": True, "worker_extension_cls": controls}
        llm = LLM(folder, max_num_seqs=256, max_num_batched_tokens=8192, **fixed, **_OPTIONS[model])
    for _ in range(FIRST_REQUESTS):
        llm.generate({"prompt_token_ids": [1]}, SamplingParams(max_tokens=1, detokenize=False), use_tqdm=False)
    return llm


def wait_until_told(file: Path | None) -> None:
    """Several benchmarks can start their engines at once, and then take turns to measure."""
    print("Warm.", flush=True)
    while file and not file.exists():
        time.sleep(0.1)


def last_status() -> status_files.WorkerStatus:
    return status_files.statuses(status_files.folder())[-1]


def tokens_a_second(llm: Any, side: str, requests: int, prompt_tokens: int, new_tokens: int) -> float:
    from vllm import SamplingParams

    rng = random.Random(0)
    prompts = [{"prompt_token_ids": rng.choices(range(1000), k=prompt_tokens)} for _ in range(requests)]
    sampling = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
    assert llm.reset_prefix_cache()
    llm.collective_rpc("take_side", args=(side,))
    before = last_status().stats
    began = time.perf_counter()
    llm.generate(prompts, sampling, use_tqdm=False)
    answered = time.perf_counter()
    while llm.collective_rpc("waiting_reruns")[0]:
        time.sleep(0.001)
    settled = time.perf_counter()

    llm.collective_rpc("take_side", args=(side,))  # which brings the statistics up to date
    status = last_status()
    checked = status.stats["steps"] - before["steps"]
    assert (status.failure, status.violations, checked >= new_tokens) == (None, [], side != OFF), status
    has_rerun = status.stats["requests_recomputed"] > before["requests_recomputed"]
    return requests * new_tokens / ((settled if has_rerun else answered) - began)


def host_microseconds(llm: Any, side: str, load: tuple[int, int, int]) -> float:
    llm.collective_rpc("take_side", args=(side,))
    llm.collective_rpc("time_hooks", args=(side != OFF,))
    tokens_a_second(llm, side, *load)
    return statistics.median(llm.collective_rpc("stop_timing")[0]) * 1e6


def measure(llm: Any, load: tuple[int, int, int], rounds: int) -> str:
    host, timers = (host_microseconds(llm, side, load) for side in (NO_RERUNS, OFF))
    sides, recomputed = [OFF, DEFAULT, NO_RERUNS], last_status().stats["requests_recomputed"]
    rates = {side: list[float]() for side in sides}
    for turn in range(rounds):
        for side in sides[turn % len(sides) :] + sides[: turn % len(sides)]:
            rates[side].append(tokens_a_second(llm, side, *load))
    recomputed = last_status().stats["requests_recomputed"] - recomputed
    plain = statistics.mean(rates[OFF])
    lines = [f"{load[0]} x {load[1]} + {load[2]}: {plain:,.1f} tokens a second {OFF}"]
    lines += [f"{loss_in_pairs(rates[side], rates[OFF])} lost {side}" for side in (DEFAULT, NO_RERUNS)]
    lines += [f"{1 - tokens_a_second(llm, EVERY_REQUEST, *load) / plain:.1%} lost {EVERY_REQUEST}, in one round"]
    lines += [f"{host - timers:.0f} host us a step, beside {timers:.0f} for the timers"]
    lines += [f"{recomputed} of {rounds * load[0]} requests were recomputed {DEFAULT}"]
    return "\n  ".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--rounds", type=int, default=6, help="one request gets twice as many")
    parser.add_argument("--wait-for", type=Path, metavar="FILE", help="measure only once this exists")
    arguments = parser.parse_args()
    engine = build(arguments.model)
    for requests, prompt_tokens, _ in LOADS:
        tokens_a_second(engine, EVERY_REQUEST, requests, prompt_tokens, 4)
    wait_until_told(arguments.wait_for)
    for each in LOADS:
        print(measure(engine, each, arguments.rounds * (2 if each[0] == 1 else 1)), flush=True)
