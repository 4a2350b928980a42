"""What each host runs: `programs.py FUNCTION OPTIONS`, with the engine's options as JSON."""

import asyncio
import json
import os
import sys
import time
from types import SimpleNamespace

# A fault that is asked for by a file is planted within 64 steps, so the first request is the victim.
LENGTHS = (80, 2)
PROMPT = [7] * 20


def ray_node(arguments):
    """`ray start`, for a cluster whose nodes are told their addresses and never look them up."""
    from ray.scripts import scripts

    scripts.ray_constants = SimpleNamespace(**vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True})
    sys.argv = ["ray", "start", *arguments]
    scripts.main()


def _join_ray():
    if address := os.environ.get("RAY_ADDRESS"):
        import ray

        ray.init(address, _node_ip_address=address.partition(":")[0])


def _vllm_sampling(length):
    from vllm import SamplingParams

    return SamplingParams(max_tokens=length, temperature=0, detokenize=False, ignore_eos=True)


def _print_metrics():
    from prometheus_client import generate_latest

    print(generate_latest().decode(), flush=True)


def vllm_engine(options):
    from vllm import LLM

    _join_ray()
    llm = LLM(**options)
    for length in LENGTHS:
        (output,) = llm.generate([{"prompt_token_ids": PROMPT}], _vllm_sampling(length), use_tqdm=False)
        print("ended by", output.outputs[0].finish_reason, flush=True)
    _print_metrics()
    llm.llm_engine.engine_core.shutdown()


def vllm_replicas(options):
    """As the server does. The engine on the other host gets the first request."""
    from vllm import AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    async def serve():
        llm = AsyncLLM.from_engine_args(AsyncEngineArgs(**options))
        for rank, length in zip((1, 0), LENGTHS, strict=True):
            request = ({"prompt_token_ids": PROMPT}, _vllm_sampling(length), f"request {rank}")
            outputs = [each async for each in llm.generate(*request, data_parallel_rank=rank)]
            print("ended by", outputs[-1].outputs[0].finish_reason, flush=True)
        await asyncio.sleep(10)  # for the reruns
        _print_metrics()
        llm.shutdown()

    asyncio.run(serve())


def vllm_headless(options):
    from vllm.entrypoints.cli.main import main

    with open(config := f"{os.environ['TMPDIR']}/options.yaml", "w") as file:
        json.dump({name.replace("_", "-"): value for name, value in options.items() if name != "model"}, file)
    sys.argv = ["vllm", "serve", options["model"], "--headless", "--config", config]
    main()


def sglang_engine(options):
    from sglang.srt.entrypoints.engine import Engine

    _join_ray()
    Engine.run_detokenizer_process_func = staticmethod(lambda *args: time.sleep(3600))
    if os.environ.get("RAY_ADDRESS"):
        from sglang.srt.ray.engine import RayEngine as Engine
    engine = Engine(**options)  # on a further node, this never returns
    for length in LENGTHS:
        sampling = {"temperature": 0, "max_new_tokens": length, "ignore_eos": True}
        *_, last = engine.generate(input_ids=PROMPT, sampling_params=sampling, stream=True)
        print("ended by", last["meta_info"]["finish_reason"]["type"].replace("abort", "error"), flush=True)
    engine.shutdown()


if __name__ == "__main__":
    globals()[sys.argv[1]](json.loads(sys.argv[2]))
