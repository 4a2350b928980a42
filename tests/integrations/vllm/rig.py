"""Builds a real engine in this process, on a GPU if there is one, and reads what its canary says."""

import gc
import json
import os
import random
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

SITE = Path(__file__).with_name("site")
ON_GPU = torch.cuda.is_available()
BLOCK = 16
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="vLLM has this on a GPU only")
on_request = pytest.mark.skipif(
    not (ON_GPU or os.environ.get("KVCANARY_SLOW_TESTS")), reason="takes long on a CPU; KVCANARY_SLOW_TESTS=1 runs it"
)


def environment():
    """Loopback only, and no usage statistics."""
    variables = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))
    if not ON_GPU:  # vLLM turns Triton off if it expects a GPU and finds no driver
        variables |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    return variables


def small_engine():
    options = {"max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 64, "block_size": BLOCK}
    if ON_GPU:
        graphs = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
        options |= {"dtype": "bfloat16", "compilation_config": graphs, "gpu_memory_utilization": 0.02}
    else:
        options |= {"dtype": "float32", "enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
    return options | {"kv_cache_memory_bytes": 2 << 20, "kernel_config": {"enable_jit_warmup": False}}


def saved_adapter_files(folder, seed):
    """Writes a LoRA adapter of the tiny Llama to `folder`."""
    from safetensors.torch import save_file

    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    layer, generator = "base_model.model.model.layers.0.self_attn.v_proj", torch.Generator().manual_seed(seed)
    shapes = {f"{layer}.lora_A.weight": (8, 64), f"{layer}.lora_B.weight": (128, 8)}
    weights = {name: torch.randn(shape, generator=generator) / 4 for name, shape in shapes.items()}
    save_file(weights, folder / "adapter_model.safetensors")
    return str(folder)


def saved_adapter(folder, seed, **arguments):
    """A request for such an adapter."""
    from vllm.lora.request import LoRARequest

    return LoRARequest("adapter", 1, saved_adapter_files(folder, seed), **arguments)


def read_events(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()] if Path(path).exists() else []


class Engine:
    def __init__(self, llm, events):
        self.llm, self._events, self._taken, self._random = llm, events, 0, random.Random(0)
        self.core = getattr(llm.llm_engine.engine_core, "engine_core", None)

    @property
    def runner(self):
        return self.core.model_executor.driver_worker.worker.model_runner

    def text(self, length):
        return [self._random.randrange(8, 200) for _ in range(length)]

    def add(self, name, prompt, new_tokens, salt=None, samples=1, transfer=None, **arguments):
        from vllm import SamplingParams

        prompt = prompt if isinstance(prompt, dict) else {"prompt_token_ids": prompt}
        sampling = SamplingParams(
            n=samples, temperature=float(samples > 1), max_tokens=new_tokens, ignore_eos=True, detokenize=False
        )
        if transfer:
            sampling.extra_args = {"kv_transfer_params": transfer}
        self.llm.llm_engine.add_request(name, prompt | {"cache_salt": salt} if salt else prompt, sampling, **arguments)

    def drain(self):
        """Each request's last output, by its name."""
        outputs = {}
        while self.llm.llm_engine.has_unfinished_requests():
            outputs |= {each.request_id: each for each in self.llm.llm_engine.step()}
        return outputs

    def generate(self, prompts, new_tokens, **arguments):
        for name, prompt in prompts.items():
            self.add(name, prompt, new_tokens, **arguments)
        return {name: list(output.outputs[0].token_ids) for name, output in self.drain().items()}

    def events(self, kind):
        return [event for event in read_events(self._events) if event["event"] == kind]

    def findings(self):
        """Those since the last call, as (reason, request). vLLM adds a suffix to the name that a request was given."""
        assert self.events("attached")
        new = self.events("violation")[self._taken :]
        self._taken += len(new)
        return [(each["reason"], each["request_id"] and each["request_id"].rpartition("-")[0]) for each in new]

    def statuses(self):
        from kvcanary.serving import status_files

        return status_files.statuses(status_files.folder())

    def stats(self):
        status = self.statuses()[-1]
        assert (status.attached, status.failure) == (True, None)
        return status.stats

    def metric(self, name):
        return sum(each.value for each in self.llm.get_metrics() if each.name == f"vllm:{name}")

    def forget(self):
        assert self.llm.reset_prefix_cache()
        self.core.step_fn()  # for the reruns that were waiting, so as not to evict anything
        self.findings()


@contextmanager
def running(model, mode="log", canary="", **options):
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    with tempfile.TemporaryDirectory() as folder:
        events = f"{folder}/events.jsonl"
        # Each second of statistics lets 100 more violations into the events.
        switch = {"KVCANARY": mode, "KVCANARY_OPTIONS": f"stats_seconds=0.1,{canary}", "KVCANARY_EVENTS": events}
        with mock.patch.dict(os.environ, switch):
            try:
                llm = LLM(model, disable_log_stats=False, **{"skip_tokenizer_init": True} | small_engine() | options)
                try:
                    yield Engine(llm, events)
                finally:
                    llm.llm_engine.engine_core.shutdown()
            finally:
                cleanup_dist_env_and_memory()
                gc.collect()
