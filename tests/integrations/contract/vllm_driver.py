"""vLLM, in this process."""

from contextlib import ExitStack, contextmanager, nullcontext
from typing import ClassVar
from unittest import mock

import pytest
import torch
from integrations.contract.driver import (
    BREAKDOWN,
    FACTORS_OF_V,
    PAGE,
    POOL_TOKENS,
    Answer,
    Ask,
    Driver,
    EngineStoppedError,
)
from integrations.vllm import bugs, rig
from tiny_models import tiny_model

from kvcanary import Canary, CanaryViolation
from kvcanary.engine import Cancel, Submit


def _scaling_v(factor):
    """In the last layer, for one forward that no graph replays."""

    def bug(runner, batch, own, other):
        def scale(module, arguments, outputs):
            hook.remove()
            projected = outputs[0] if isinstance(outputs, tuple) else outputs
            projected[..., own, -module.output_sizes[-1] :] *= factor

        hook = runner.model.model.layers[-1].self_attn.qkv_proj.register_forward_hook(scale)

    return bug


def _nan_in_the_dummy_slot(runner, batch, own, other):
    for cache in runner.kv_caches_by_layer.values():
        cache[0] = torch.nan


_BUGS = {
    **{name: _scaling_v(factor) for name, factor in FACTORS_OF_V.items()},
    "nan_in_the_dummy_slot": _nan_in_the_dummy_slot,
    "stray_write": bugs.stray_write,
    "foreign_row": bugs.foreign_row,
    "foreign_block": bugs.foreign_block,
    "wrong_write_slot": bugs.slot_off_by_one,
    "wrong_token": bugs.wrong_input,
    "wrong_position": bugs.wrong_position,
}


@contextmanager
def _noticing_a_stop():
    try:
        yield
    except (CanaryViolation, MemoryError) as error:
        raise EngineStoppedError(repr(error)) from error


class VllmDriver(Driver):
    own_bugs: ClassVar = {"foreign_block": "BROKEN_CHAIN"}
    stray_layers = (0,)

    @classmethod
    @contextmanager
    def running(cls, mode="log", options="", unguardable=False):
        with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
            patch.syspath_prepend(rig.SITE)
            for name, value in rig.environment().items():
                patch.setenv(name, value)
            if unguardable:
                patch.setattr(Canary, "__init__", mock.Mock(side_effect=MemoryError(BREAKDOWN)))
            blocks = POOL_TOKENS // rig.BLOCK + 1  # one is the dummy
            with _noticing_a_stop():
                engine = stack.enter_context(
                    rig.running(tiny_model("llama"), mode, options, num_gpu_blocks_override=blocks)
                )
            yield cls(engine)

    def _planted(self, bug):
        if bug == "broken_canary":
            return mock.patch.object(Canary, "step", side_effect=MemoryError(BREAKDOWN))
        return bugs.planted(self.rig.runner, _BUGS[bug]) if bug else nullcontext()

    def serve(self, *asks, bug=None):
        for ask in asks:
            self.rig.add(ask.name, ask.prompt, ask.new_tokens, ask.salt)
        with _noticing_a_stop(), self._planted(bug):
            outputs = self.rig.drain()
        return {
            name: Answer(
                list(each.outputs[0].token_ids), each.num_cached_tokens, each.outputs[0].finish_reason == "error"
            )
            for name, each in outputs.items()
        }

    def serve_a_crowd(self, *asks):
        before = self.rig.metric("num_preemptions")
        self.serve(*asks)
        return self.rig.metric("num_preemptions") - before

    def hang_up_on(self, ask):
        self.rig.add(ask.name, ask.prompt, ask.new_tokens)
        while not self.rig.llm.llm_engine.step():
            pass
        self.rig.llm.llm_engine.abort_request([ask.name])

    def serve_with_one_cache_key(self, first, second):
        from vllm_rig import no_extra_keys

        prompt = self.text(PAGE + 2)
        with mock.patch("vllm.v1.core.kv_cache_utils.generate_block_hash_extra_keys", no_extra_keys):
            for name in (first, second):
                self.serve(Ask(name, prompt, 1, salt=f"secret of the {name}"))

    def load_other_weights(self):
        self.rig.llm.collective_rpc("reload_weights", kwargs={"weights_path": tiny_model("llama", next(self.seeds))})

    def play(self, workload):
        engine = self.rig.llm.llm_engine
        for event in workload.events:
            if isinstance(event, Submit):
                each = event.request
                self.rig.add(str(each.id), list(each.prompt), each.max_new_tokens, each.salt, each.samples)
            elif isinstance(event, Cancel):
                engine.abort_request([str(event.id)])
            else:
                for _ in range(event.count):
                    if engine.has_unfinished_requests():
                        engine.step()
        self.rig.drain()
