"""What the switch costs a live SGLang, beside SGLang's own canary: python benchmarks/live_sglang.py. It needs a GPU.

Four engines of Llama 1B's shape, with dummy weights, share the GPU and take turns at the same prompts. Those whose
turn it is not are stopped. Each timing ends with one more short request, which must wait for the exit audits. The
warm-up spends recomputation's opening allowance. With recompute=1, a timing also waits for every rerun.
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
from live_vllm import FIRST_REQUESTS, MODELS

from kvcanary.serving import status_files

Load = tuple[int, int, int]  # requests, prompt tokens, new tokens
LOADS = [(1, 1024, 128), (64, 1024, 128), (256, 128, 128), (8, 4096, 1)]
THEIRS, OURS, EVERY_REQUEST = "--kv-canary raise", "KVCANARY=raise", "recompute=1"
SIDES: dict[str, dict[str, Any]] = {"No canary": {}, THEIRS: {"kv_canary": "raise"}, OURS: {}, EVERY_REQUEST: {}}
_OPTIONS = {"load_format": "dummy", "skip_tokenizer_init": True, "host": "127.0.0.1", "random_seed": 0}
_OPTIONS |= {"context_length": 4200, "max_total_tokens": 100_000, "max_running_requests": 256}
_OPTIONS |= {"chunked_prefill_size": 8192, "cuda_graph_bs_decode": [1, 64, 256], "cuda_graph_bs_prefill": [1024]}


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
        while order := pipe.recv():
            (requests, prompt_tokens, new_tokens), rng = order[0], random.Random(order[1])
            prompts = [rng.choices(range(3, 100_000), k=prompt_tokens) for _ in range(requests)]
            sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
            began = time.perf_counter()
            engine.generate(input_ids=prompts, sampling_params=sampling)
            engine.generate(input_ids=[1], sampling_params=sampling | {"max_new_tokens": 1})
            served += requests + 1
            if variables["KVCANARY_OPTIONS"]:
                wait_for_reruns(served)
            seconds = time.perf_counter() - began
            if variables["KVCANARY"]:
                wait_for_reruns(served)
            time.sleep(0.05)  # to fall idle
            pipe.send(requests * (new_tokens if new_tokens > 1 else prompt_tokens) / seconds)


class Side:
    def __init__(self, name: str, options: dict[str, Any]) -> None:
        variables = {"KVCANARY": "raise" if name in (OURS, EVERY_REQUEST) else ""}
        variables["KVCANARY_OPTIONS"] = name if name == EVERY_REQUEST else ""
        variables["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{options['model_path']}/{id(self)}"
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, variables, options | SIDES[name]))
        self.process.start()

    def let_run(self, runs: bool) -> None:
        for child in psutil.Process(self.process.pid).children() if self.process.is_alive() else ():
            child.resume() if runs else child.suspend()

    def tokens_a_second(self, load: Load, seed: int) -> float:
        self.let_run(True)
        self.pipe.send((load, seed))
        rate = self.pipe.recv()
        self.let_run(False)
        return rate


def warm_up(sides: dict[str, Side], loads: list[Load]) -> None:
    for seed, (requests, prompt_tokens, new_tokens) in enumerate(loads, 1 << 30):
        for side in sides.values():
            side.pipe.send(((requests, prompt_tokens, min(new_tokens, 4)), seed))
    for side in sides.values():
        for _ in loads:
            side.pipe.recv()
        side.let_run(False)


def measure(sides: dict[str, Side], loads: list[Load], seconds: float) -> dict[str, list[list[float]]]:
    """Each side's rates, by load and by round. It runs as many rounds as fit, and at least one."""
    rates: dict[str, list[list[float]]] = {name: [[] for _ in loads] for name in sides}
    names, began, rounds = list(sides), time.monotonic(), 0
    while not rounds or (time.monotonic() - began) / rounds * (rounds + 1) <= seconds:
        for column, load in enumerate(loads):
            for name in names[rounds % len(names) :] + names[: rounds % len(names)]:
                rates[name][column].append(sides[name].tokens_a_second(load, rounds * len(loads) + column))
        rounds += 1
        print(f"Round {rounds}:", {name: [round(each[-1]) for each in rates[name]] for name in names}, flush=True)
    return rates


def table(rates: dict[str, list[list[float]]], loads: list[Load]) -> str:
    def cell(values: list[float], form: str) -> str:
        return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"

    rows = [["Tokens a second: median (range)", *("{} x {} + {}".format(*load) for load in loads)]]
    rows += [["---"] * len(rows[0])]
    rows += [[name, *(cell(column, ",.0f") for column in columns)] for name, columns in rates.items()]
    for other in (name for name in rates if name not in (OURS, EVERY_REQUEST)):
        pairs = zip(rates[OURS], rates[other], strict=True)
        gains = [[ours / theirs - 1 for ours, theirs in zip(*columns, strict=True)] for columns in pairs]
        rows += [[f"{OURS} against {other}, round by round", *(cell(column, "+.1%") for column in gains)]]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=65, help="how long to measure")
    parser.add_argument("--wait-for", type=Path, metavar="FILE", help="measure only once this exists")
    parser.add_argument("--options", type=json.loads, default={}, metavar="JSON", help="more of SGLang's options")
    parser.add_argument("--tiny", action="store_true", help="one layer and a few tokens, to try the script out")
    arguments = parser.parse_args()
    loads = [(1, 16, 4), (4, 16, 1)] if arguments.tiny else LOADS
    config = MODELS["1b"] | {"max_position_embeddings": 8192} | ({"num_hidden_layers": 1} if arguments.tiny else {})
    workers = status_files.folder()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        sides = {name: Side(name, _OPTIONS | {"model_path": folder} | arguments.options) for name in SIDES}
        try:
            warm_up(sides, loads)
            print("Warm.", flush=True)
            while arguments.wait_for and not arguments.wait_for.exists():
                time.sleep(0.1)
            rates = measure(sides, loads, arguments.seconds)
            print(table(rates, loads), flush=True)
            guarded = status_files.statuses(workers)
            assert [(each.failure, each.violations) for each in guarded] == [(None, [])] * 2, guarded
            for status in guarded:
                assert status.stats["steps"] >= len(rates[OURS][0]) * sum(load[2] for load in loads), status
                print(status.stats, status.not_recomputed, flush=True)
        finally:
            for side in sides.values():
                side.let_run(True)
                if side.process.is_alive():
                    side.pipe.send(None)
            for side in sides.values():
                side.process.join()


if __name__ == "__main__":
    main()
