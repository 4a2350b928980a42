"""Times a step under changes to the default tuning: `python benchmarks/tune.py '{"verify_tile": 1024}' ...`."""

import json
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context

import torch
import triton
from shapes import SHAPES, Shape, Workbench
from timing import captured, device_times, microseconds, step

from kvcanary.kernels.catalogue import variants
from kvcanary.kernels.tuning import Tuning, tuned

KV_SHAPES = {"NHD 64x1024+1": Shape((1024,) * 64), "NHD 1x0+4096": Shape((0,), 4096), "HND 1x0+4096": Shape((0,), 4096)}


def tuning_for(text: str) -> Tuning:
    changes = json.loads(text)
    changes |= {name: tuple(map(tuple, pairs)) for name, pairs in changes.items() if name.endswith("_blocks")}
    return replace(Tuning(), **changes)


def compile_kernel(text: str, name: str, target: object) -> None:
    variants(tuning_for(text), 512)[name].compile(target)


def main(texts: list[str]) -> None:
    device, target = torch.device("cuda"), triton.runtime.driver.active.get_current_target()
    jobs = {variant: (text, name) for text in texts for name, variant in variants(tuning_for(text), 512).items()}
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as processes:
        for job in [processes.submit(compile_kernel, *job, target) for job in jobs.values()]:
            job.result()
    benches = {name: Workbench(shape, device) for name, shape in (SHAPES | KV_SHAPES).items()}
    pools = {name: benches[name].llama_pool(name[:3]) for name in KV_SHAPES}
    print(*benches, sep=" | ")
    for text in texts:
        for name, bench in benches.items():
            with tuned(tuning_for(text)):
                canary = bench.canary(kv=pools.get(name, ()), check_unowned=True, poison=True)
            replay = captured(lambda canary=canary, bench=bench: step(canary, bench.batch))
            print(f"{microseconds(device_times(replay, milliseconds=15)):6.1f}", end="")
            canary.assert_clean()
        print("", text, flush=True)


if __name__ == "__main__":
    main(["{}", *sys.argv[1:]])
