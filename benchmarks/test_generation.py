"""What a user pays end to end: transformers' continuous batching with CUDA graphs, with and without the canary."""

import gc
import statistics
import time
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from integrations.transformers import faults
from integrations.transformers.rig import EVERY_CHECK, HAS_SECTORS, decoding, running_on
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, LlamaConfig

from kvcanary import CanaryViolation
from kvcanary.integrations.transformers import attach

LLAMA_1B = {
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
LLAMA_TINY = {**dict.fromkeys(LLAMA_1B, 2), "hidden_size": 32, "vocab_size": 32}
MIN_ROUNDS, MAX_ROUNDS, SECONDS = 2, 12, 7


class Generation:
    """One engine that runs the same requests again and again, on this thread and in the order of its own loop."""

    def __init__(self, device, tiny, asynchronous):
        requests, prompt_len, page_size, shortest = (2, 8, 8, 6) if tiny else (32, 256, 256, 48)
        torch.manual_seed(0)
        with device:
            config = LlamaConfig(**(LLAMA_TINY if tiny else LLAMA_1B), tie_word_embeddings=True)
            self.model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")
        self.model._supports_flash_attn = False  # the same attention on every machine
        self.device, self.asynchronous = device, asynchronous
        self.prompts = torch.randint(config.vocab_size, (requests, prompt_len)).tolist()
        # Requests end one by one and nothing is cached, so pages are freed and poisoned while the clock runs.
        self.lengths = range(shortest, shortest + requests)
        settings = ContinuousBatchingConfig(
            **{"page_size" if HAS_SECTORS else "block_size": page_size},
            num_blocks=3 * requests + 2,
            max_batch_tokens=4 * prompt_len,
            max_requests_per_batch=requests,
            allow_block_sharing=False,
            use_cuda_graph=True,
            use_async_batching=asynchronous,
            q_padding_interval_size=requests,
            kv_padding_interval_size=16 * page_size,
        )
        self.manager = self.model.init_continuous_batching(decoding(), settings)
        self.manager.warmup()
        self.processor = self.manager.batch_processor

    def run(self):
        """Seconds and forwards."""
        self.processor.reset()
        self.processor.prepare_next_batch()  # nothing is queued yet; an attached canary is built here
        for prompt, length in zip(self.prompts, self.lengths, strict=True):
            self.manager.add_request(prompt, max_new_tokens=length)
        steps = 0
        with self._stopwatch() as seconds:
            while self.processor.prepare_next_batch():
                self.manager._generation_step()
                if steps or not self.asynchronous:
                    self.processor.update_batch()
                steps += 1
        outputs = self.manager.output_router.output_queue
        assert sorted(len(outputs.get_nowait().generated_tokens) for _ in self.prompts) == list(self.lengths)
        return seconds[0], steps

    def run_checked(self):
        # Each `attach` would get recomputation's opening allowance anew, and so prefill every request again.
        with patch("kvcanary.serving.recompute.planner.OPENING_TOKENS", 0), attach(**EVERY_CHECK) as canary:
            seconds, steps = self.run()
        report = canary.report()
        # The last token of a request is never read, unless async batching has already scheduled it.
        written = sum(map(len, self.prompts)) + sum(self.lengths) - (0 if self.asynchronous else len(self.prompts))
        assert (report.steps, report.tokens_written) == (steps, written)
        assert report.entries_verified > written
        assert report.entries_skipped == report.identity_unchecked == 0 < report.entries_audited
        assert report.requests_recomputed < len(self.prompts)
        return seconds, report

    @contextmanager
    def _stopwatch(self):
        wait, seconds = torch.get_device_module(self.device).synchronize, []
        gc.disable()
        try:
            wait()
            start = time.perf_counter()
            yield seconds
            wait()
            seconds.append(time.perf_counter() - start)
        finally:
            gc.enable()


@pytest.mark.parametrize("batching", ["sync", "async"])
def test_generation(batching, measure, tiny):
    device = torch.device("cpu" if tiny else "cuda")
    with running_on(device):
        generation = Generation(device, tiny, asynchronous=batching == "async")
        _, report = generation.run_checked()  # captures the graphs and compiles the kernels
        plain, checked = [], []
        arms = [lambda: plain.append(generation.run()[0]), lambda: checked.append(generation.run_checked()[0])]
        deadline = time.perf_counter() + (0 if tiny else SECONDS)
        with patch.object(generation.processor.model_runner, "_capture_graph", side_effect=AssertionError("a capture")):
            while len(plain) < MIN_ROUNDS or (len(plain) < MAX_ROUNDS and time.perf_counter() < deadline):
                for arm in arms:
                    arm()
                arms.reverse()
        with faults.flipped_bit(), pytest.raises(CanaryViolation, match="KV_CHANGED"):
            generation.run_checked()

    overheads = [100 * (on / off - 1) for on, off in zip(checked, plain, strict=True)]
    added = statistics.median(on - off for on, off in zip(checked, plain, strict=True))
    measure(
        checked,
        tolerance=0.5,  # much of a step is the engine's Python
        overhead_percent=statistics.median(overheads),
        overhead_percent_lowest=min(overheads),
        overhead_percent_highest=max(overheads),
        added_us_per_step=1e6 * added / report.steps,
        seconds_without_canary=statistics.median(plain),
        steps=report.steps,
        tokens_generated=sum(generation.lengths),
        entries_verified=report.entries_verified,
        entries_audited=report.entries_audited,
        parameters=generation.model.num_parameters(),
    )
