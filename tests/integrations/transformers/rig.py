"""Tiny random models, and the real engine behind the harness's `Engine` protocol."""

import atexit
import gc
import json
import os
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from integrations.transformers.stand_ins import attend_through_block_table, cuda_stand_ins
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching import cache as engine_cache

from kvcanary.integrations.transformers import attach
from kvcanary.integrations.transformers.hooks import install
from kvcanary.integrations.transformers.release import BATCHING_MODULE, GENERATE_MODULE
from kvcanary.serving import settings, status_files

HAS_SECTORS = "page_size" in ContinuousBatchingConfig.__dataclass_fields__
CPU = torch.device("cpu")
VOCAB_SIZE = 32
WINDOW = 6  # wraps early, and ends in the middle of a page
EVERY_CHECK = {"check_finite": True, "poison": True}
# They share a prefix, one is a whole number of pages and comes twice, and one is longer than a chunk.
PROMPTS = [[1, 2, 3, 4, 5, 6, 7, 8, *tail] for tail in ([], [9], [10] * 3, [], [11] * 10)] + [[12, 13]]
TIGHT, ROOMY = 8, 64  # pages: enough for the longest request alone, and for all at once

_SHAPE = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": VOCAB_SIZE}
_HYBRID = ["sliding_attention", "full_attention", "sliding_attention"]
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
_CONFIGS = {
    "full": ("LlamaConfig", {"num_hidden_layers": 2}),
    "sliding": ("MistralConfig", {"num_hidden_layers": 2, "sliding_window": WINDOW}),
    "hybrid": (
        "Qwen2Config",
        {"num_hidden_layers": 3, "layer_types": _HYBRID, "use_sliding_window": True, "sliding_window": WINDOW},
    ),
    "latent": ("DeepseekV3Config", {"num_hidden_layers": 2, "num_key_value_heads": 2, **_LATENT}),
}
KINDS = [kind for kind in _CONFIGS if kind != "latent" or hasattr(engine_cache, "MLACacheAllocator")]


@cache
def tiny_model(kind, device=CPU, **overrides):
    name, own = _CONFIGS[kind]
    fields = {**_SHAPE, "num_key_value_heads": 1, "initializer_range": 0.3, **own, **overrides}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(getattr(transformers, name)(**fields), attn_implementation="sdpa")
    model._supports_flash_attn = False  # else the engine looks for it, on the network too
    model.register_forward_pre_hook(attend_through_block_table, with_kwargs=True)
    return model.to(device).eval()


@dataclass(frozen=True)
class Setup:
    kind: str = "full"
    graphs: bool = False
    asynchronous: bool = False
    offload: bool = False
    block_table: bool = False
    sharing: bool = True
    scheduler: str = "fifo"

    def config(self, page_size=4, num_pages=24, chunk_size=16, max_running=8):
        groups = len(_HYBRID) if self.kind == "hybrid" and not HAS_SECTORS else 1
        return ContinuousBatchingConfig(
            **{"page_size" if HAS_SECTORS else "block_size": page_size},
            num_blocks=groups * num_pages,
            max_batch_tokens=chunk_size,
            max_requests_per_batch=min(max_running, chunk_size),
            max_blocks_per_request=num_pages if self.block_table else None,
            use_cuda_graph=self.graphs,
            q_padding_interval_size=8,
            kv_padding_interval_size=64,
            use_async_batching=self.asynchronous,
            cpu_offload_space=2**-12 if self.offload else 0.0,
            allow_block_sharing=self.sharing,
            scheduler_type=self.scheduler,
            seed=0,
        )


def decoding(max_new_tokens=8, samples=1):
    """Greedy, unless there are forks: those must part ways."""
    sampling = {"do_sample": True, "top_k": None, "num_return_sequences": samples} if samples > 1 else {}
    return GenerationConfig(max_new_tokens=max_new_tokens, eos_token_id=-1, **sampling)


@contextmanager
def running_on(device):
    if device.type == "cpu":
        # The engine collects garbage whenever it stops, which takes longer than a tiny workload.
        with patch.object(gc, "collect", lambda: 0), cuda_stand_ins():
            yield
    else:
        gc.collect()  # an earlier engine must not be destroyed while this one captures a graph
        yield


def generate(setup, device=CPU, prompts=PROMPTS, samples=1, num_pages=TIGHT):
    """Each output by request id. Every request is queued before the engine's thread starts, so runs repeat."""
    with running_on(device):
        model = tiny_model(setup.kind, device)
        manager = model.init_continuous_batching(decoding(samples=samples), setup.config(num_pages=num_pages))
        if samples == 1:  # warm-up would sample from uninitialised KV
            manager.warmup()
        manager.add_requests(prompts)
        manager.start()
        manager.stop()
    return {output.request_id: output for output in manager.output_router.output_queue.queue}


class SteppedEngine:
    """The engine's own loop, one turn at a time on the caller's thread."""

    def __init__(self, setup, sizing, mode="log"):
        with ExitStack() as stack:
            stack.enter_context(running_on(CPU))
            stack.callback(vars(self).clear)  # destroying the engine collects garbage too
            self.canary = stack.enter_context(attach(mode, **EVERY_CHECK))
            # 5.17 allocates up to a page ahead.
            config = setup.config(sizing.page_size, sizing.num_pages + 1, sizing.chunk_size, sizing.max_running)
            self.manager = tiny_model(setup.kind).init_continuous_batching(decoding(samples=2), config)
            self.manager.warmup()
            self.close = stack.pop_all().close
        self.processor = self.manager.batch_processor
        self._first_of_two = setup.asynchronous
        self._samples = {}

    def submit(self, request):
        self._samples[request.id] = self.manager.num_return_sequences = request.samples
        self.manager.add_request(list(request.prompt), str(request.id), request.max_new_tokens)

    def cancel(self, request_id):
        self.manager.cancel_request(str(request_id))
        for child in range(self._samples[request_id] - 1):
            self.manager.cancel_request(f"{request_id}__child#{child}")

    def step(self):
        if self.processor.prepare_next_batch():
            self.manager._generation_step()
            if not self._first_of_two:
                self.processor.update_batch()
            self._first_of_two = False
        return self.processor.has_pending_requests()

    def finish(self):
        self.canary.sweep()
        self.manager.destroy()


class Switch:
    """Reads what the workers of this process say while the switch is on."""

    def __init__(self, folder):
        self._folder, self._taken = Path(folder), 0

    def events(self, kind):
        path = self._folder / "events"
        lines = path.read_text().splitlines() if path.exists() else []
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    def findings(self):
        """Those since the last call, as (reason, request)."""
        new = self.events("violation")[self._taken :]
        self._taken += len(new)
        return [(each["reason"], each["request_id"]) for each in new]

    def statuses(self):
        return status_files.statuses(self._folder)

    def failures(self):
        return [status.failure for status in self.statuses()]

    def stats(self):
        status = self.statuses()[-1]
        assert (status.attached, status.failure) == (True, None)
        return status.stats


@contextmanager
def switched_on(mode="log", options=""):
    """The hooks that `kvcanary run` installs, in this process."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        variables = {"KVCANARY": mode, "KVCANARY_OPTIONS": f"stats_seconds=0.1,{options}"}
        variables |= {"KVCANARY_EVENTS": f"{folder}/events", status_files.VARIABLE: folder}
        stack.enter_context(patch.dict(os.environ, variables))
        if chosen := settings.from_environment():
            for module in map(import_module, (BATCHING_MODULE, GENERATE_MODULE)):
                with patch.object(atexit, "register", stack.callback):
                    install(chosen, module)
        yield Switch(folder)
