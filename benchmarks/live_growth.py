"""How a guarded vLLM grows with its job: python benchmarks/live_growth.py. It needs a GPU.

One engine of Llama 1B's shape serves a usual job, and then ten times its requests, its tokens and its length of run.
Each row gives the time in all and in kvcanary's hooks, and the engine's memory afterwards.
"""

import argparse
import random
import time
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from live_vllm import DEFAULT, Controls, build, last_status, wait_until_told


class Job(NamedTuple):
    requests: int = 25  # at once
    prompt_tokens: int = 256
    new_tokens: int = 16
    batches: int = 8


JOBS = {
    "The usual job": Job(),
    "Ten times the requests": Job(requests=250),
    "Ten times the tokens": Job(prompt_tokens=2560, new_tokens=160),
    "Ten times the run": Job(batches=80),
    "The usual job again": Job(),
}


class MemoryControls(Controls):
    def mebibytes(self) -> tuple[float, float]:
        """Those on the host now, and the most that torch has had on the GPU since the last call."""
        most = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return psutil.Process().memory_info().rss / 2**20, most / 2**20


def serve(llm: Any, job: Job, rng: random.Random) -> None:
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=job.new_tokens, ignore_eos=True, detokenize=False)
    for _ in range(job.batches):
        prompts = [{"prompt_token_ids": rng.choices(range(1000), k=job.prompt_tokens)} for _ in range(job.requests)]
        llm.generate(prompts, sampling, use_tqdm=False)


def row(llm: Any, name: str, rng: random.Random) -> str:
    llm.collective_rpc("mebibytes")
    llm.collective_rpc("time_hooks", args=(True,))
    began = time.perf_counter()
    serve(llm, JOBS[name], rng)
    seconds = time.perf_counter() - began
    (in_hooks,), ((host, device),) = llm.collective_rpc("stop_timing"), llm.collective_rpc("mebibytes")
    return f"| {name} | {seconds:.2f} | {sum(in_hooks):.3f} | {host:,.0f} | {device:,.0f} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wait-for", type=Path, metavar="FILE", help="measure only once this exists")
    arguments = parser.parse_args()
    engine, generator = build("1b", "live_growth.MemoryControls"), random.Random(0)
    engine.collective_rpc("take_side", args=(DEFAULT,))
    serve(engine, Job(), generator)
    wait_until_told(arguments.wait_for)
    print("| | Seconds | Seconds in hooks | MiB on the host | Peak MiB on the GPU |\n|---|---|---|---|---|")
    for each in JOBS:
        print(row(engine, each, generator), flush=True)
    status = last_status()
    assert (status.failure, status.violations) == (None, []), status
    assert status.stats["exit_audits"] >= sum(job.requests * job.batches for job in JOBS.values()), status
