"""What the switch costs a live SGLang, beside SGLang's own canary: python benchmarks/live_sglang.py. It needs a GPU.

Engines of Llama 1B's shape, with dummy weights, share the GPU and take turns at the same prompts. Those whose turn it
is not are stopped. Start-ups differ more than rounds do, so each side has two engines in each of several waves. The
host's speed drifts from wave to wave, so each engine is set against those that took their turns next to it. A short
request wakes the engine before each timing, and the timing ends with another, which must wait for the exit audits. The
warm-up spends recomputation's opening allowance, and compiles what the loads need. With recompute=1, which has one
engine in a wave, a timing also waits for every rerun.
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections import defaultdict
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
from intervals import loss_in_pairs
from live_vllm import FIRST_REQUESTS, MODELS, wait_until_told

from kvcanary.serving import status_files

Load = tuple[int, int, int]  # requests, prompt tokens, new tokens
LOADS = [(1, 1024, 128), (64, 1024, 128), (256, 128, 128), (8, 4096, 1)]
PLAIN, THEIRS, OURS, EVERY_REQUEST = "No canary", "--kv-canary raise", "KVCANARY=raise", "recompute=1"
SIDES: dict[str, dict[str, Any]] = {PLAIN: {}, THEIRS: {"kv_canary": "raise"}, OURS: {}, EVERY_REQUEST: {}}
_WAVE = [PLAIN, THEIRS, OURS, PLAIN, THEIRS, OURS, EVERY_REQUEST]  # an engine takes about 8 GB
_OPTIONS = {"load_format": "dummy", "skip_tokenizer_init": True, "host": "127.0.0.1", "random_seed": 0}
_OPTIONS |= {"context_length": 4200, "max_total_tokens": 80_000, "max_running_requests": 256}
_OPTIONS |= {"chunked_prefill_size": 8192, "cuda_graph_bs_decode": [1, 64, 256], "cuda_graph_bs_prefill": [1024]}
_TINY = {"num_hidden_layers": 1, "hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8}


def wait_for_reruns(served: int) -> None:
    """Until this process's engine has settled what becomes of each request that it has served."""
    own = {child.pid for child in psutil.Process().children(recursive=True)}
    while True:
        (status,) = [each for each in status_files.statuses(status_files.folder()) if each.pid in own]
        settled = [count for cause, count in status.not_recomputed.items() if "still waiting" not in cause]
        if status.stats.get("requests_recomputed", 0) + sum(settled) >= served:
            return
        time.sleep(0.001)


def serve(pipe: Connection, variables: dict[str, str], options: dict[str, Any]) -> None:
    os.environ |= variables | {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    from sglang.srt.entrypoints.engine import Engine

    with Engine(**options) as engine:
        for served in range(1, FIRST_REQUESTS + 1):
            engine.generate(input_ids=[served], sampling_params={"temperature": 0, "max_new_tokens": 1})
            time.sleep(0.05)  # to fall idle
        engine.freeze_gc()  # as SGLang's server does once it is warm. A full collection would stop it for 0.4 s
        while order := pipe.recv():
            (requests, prompt_tokens, new_tokens), rng = order[0], random.Random(order[1])
            prompts = [rng.choices(range(3, 100_000), k=prompt_tokens) for _ in range(requests)]
            sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
            engine.generate(input_ids=[2], sampling_params=sampling | {"max_new_tokens": 1})
            began = time.perf_counter()
            engine.generate(input_ids=prompts, sampling_params=sampling)
            engine.generate(input_ids=[1], sampling_params=sampling | {"max_new_tokens": 1})
            served += requests + 2
            if variables["KVCANARY_OPTIONS"]:
                wait_for_reruns(served)
            seconds = time.perf_counter() - began
            if variables["KVCANARY"]:
                wait_for_reruns(served)
            time.sleep(0.05)  # to fall idle
            pipe.send(requests * (new_tokens if new_tokens > 1 else prompt_tokens) / seconds)


class StartUp:
    def __init__(self, side: str, options: dict[str, Any]) -> None:
        self.side, self.rates = side, defaultdict[Load, list[float]](list)
        variables = {"KVCANARY": "raise" if side in (OURS, EVERY_REQUEST) else ""}
        variables["KVCANARY_OPTIONS"] = side if side == EVERY_REQUEST else ""
        variables["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{options['model_path']}/{id(self)}"
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, variables, options | SIDES[side]))
        self.process.start()

    def let_run(self, runs: bool) -> None:
        for child in psutil.Process(self.process.pid).children() if self.process.is_alive() else ():
            child.resume() if runs else child.suspend()

    def serve_timed(self, load: Load, seed: int) -> None:
        self.let_run(True)
        self.pipe.send((load, seed))
        self.rates[load].append(self.pipe.recv())
        self.let_run(False)


def warm_up(engines: list[StartUp], loads: list[Load]) -> None:
    for seed, load in enumerate(loads, 1 << 30):
        for engine in engines:
            engine.pipe.send((load, seed))
    for engine in engines:
        for _ in loads:
            engine.pipe.recv()
        engine.let_run(False)


def measure(engines: list[StartUp], loads: list[Load], rounds: int) -> None:
    for turn in range(rounds):
        for column, load in enumerate(loads):
            for engine in engines[:: -1 if turn % 2 else 1]:
                engine.serve_timed(load, seed=turn * len(loads) + column)
        for engine in engines:
            print(f"Round {turn + 1}, {engine.side}:", [round(engine.rates[load][-1]) for load in loads], flush=True)


def table(engines: list[StartUp], loads: list[Load]) -> str:
    def rates(side: str, load: Load) -> list[float]:
        return [statistics.harmonic_mean(each.rates[load]) for each in engines if each.side == side]

    rows = [["Tokens a second", *("{} x {} + {}".format(*load) for load in loads)], ["---"] * (1 + len(loads))]
    rows += [[side, *(f"{statistics.mean(rates(side, load)):,.0f}" for load in loads)] for side in SIDES]
    for side, other in ((THEIRS, PLAIN), (OURS, PLAIN), (OURS, THEIRS)):
        losses = [loss_in_pairs(rates(side, load), rates(other, load)) for load in loads]
        rows += [[f"What {side} loses against {other}", *losses]]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def one_wave(options: dict[str, Any], loads: list[Load], rounds: int, wait_for: Path | None) -> list[StartUp]:
    engines = [StartUp(side, options) for side in _WAVE]
    try:
        warm_up(engines, loads)
        wait_until_told(wait_for)
        measure(engines, loads, rounds)
    finally:
        for engine in engines:
            engine.let_run(True)
            if engine.process.is_alive():
                engine.pipe.send(None)
        for engine in engines:
            engine.process.join()
    return engines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--waves", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=3, help="in each wave")
    parser.add_argument("--wait-for", type=Path, metavar="FILE", help="measure only once this exists")
    parser.add_argument("--options", type=json.loads, default={}, metavar="JSON", help="more of SGLang's options")
    parser.add_argument("--tiny", action="store_true", help="one small layer and a few tokens, to try the script out")
    arguments = parser.parse_args()
    loads = [(1, 16, 4), (4, 16, 1)] if arguments.tiny else LOADS
    config = MODELS["1b"] | {"max_position_embeddings": 8192} | (_TINY if arguments.tiny else {})
    workers, engines = status_files.folder(), list[StartUp]()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        options = _OPTIONS | {"model_path": folder} | arguments.options
        for _ in range(arguments.waves):
            engines += one_wave(options, loads, arguments.rounds, arguments.wait_for)
    print(table(engines, loads), flush=True)
    guarded = status_files.statuses(workers)
    assert len(guarded) == sum(each.side in (OURS, EVERY_REQUEST) for each in engines), guarded
    for status in guarded:
        assert (status.failure, status.violations) == (None, []), status
        assert status.stats["steps"] >= arguments.rounds * sum(load[2] for load in loads), status
        print(status.stats, status.not_recomputed, flush=True)


if __name__ == "__main__":
    main()
