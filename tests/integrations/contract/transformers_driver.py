"""The continuous batching of transformers, in this process."""

from contextlib import ExitStack, contextmanager, nullcontext
from typing import ClassVar
from unittest import mock

import torch
from integrations.contract.driver import (
    BREAKDOWN,
    PAGE,
    POOL_TOKENS,
    Answer,
    Ask,
    Driver,
    EngineStoppedError,
)
from integrations.transformers import faults, rig
from tiny_models import tiny_model
from transformers import AutoModelForCausalLM
from transformers.generation.continuous_batching import offloading_manager, scheduler

from kvcanary import Canary

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class TransformersDriver(Driver):
    own_bugs: ClassVar = {"foreign_slot": "MISPLACED"}
    has_abort = has_salts = is_a_server = decodes_in_graphs = False
    stray_layers = ()  # it changes a whole row, and only the layer of a single word can be found

    def __init__(self, switch, model):
        super().__init__(switch)
        self._model = model

    @classmethod
    @contextmanager
    def running(cls, mode="log", options="", unguardable=False):
        model = AutoModelForCausalLM.from_pretrained(tiny_model("llama"), attn_implementation="sdpa").to(DEVICE)
        model._supports_flash_attn = False  # else the engine looks for it, on the network too
        with ExitStack() as stack:
            if unguardable:
                stack.enter_context(mock.patch.object(Canary, "__init__", side_effect=MemoryError(BREAKDOWN)))
            switch = stack.enter_context(rig.switched_on(mode, options))
            stack.enter_context(rig.running_on(DEVICE))
            stack.callback(model.destroy_cached_continuous_batching_manager)
            yield cls(switch, model)

    def _planted(self, bug):
        if bug == "broken_canary":
            return mock.patch.object(Canary, "step", side_effect=MemoryError(BREAKDOWN))
        if bug in ("nan_written", "wrong_kv_written", "nan_in_the_dummy_slot"):
            return faults.after_the_victims_forward(getattr(faults, bug))
        return faults.at_the_victim(getattr(faults, bug)) if bug else nullcontext()

    def _manager_with(self, *asks):
        config = rig.Setup().config(page_size=PAGE, num_pages=POOL_TOKENS // PAGE, chunk_size=4 * PAGE)
        manager = self._model.init_continuous_batching(rig.decoding(), config)
        manager.background_thread_status.clear()  # a manager that has stopped takes no requests
        for ask in asks:
            manager.add_request(ask.prompt, ask.name, ask.new_tokens)
        return manager

    def serve(self, *asks, bug=None):
        manager, cached_tokens = self._manager_with(*asks), {}

        def note_the_hit(search, cache, name, prompt):
            cached_tokens[name] = search(cache, name, prompt)
            return cached_tokens[name]

        with self._planted(bug), faults.wrapped(scheduler.PagedAttentionCache, "search_prefix_match", note_the_hit):
            manager.start()
            manager.stop(keep_for_next_session=True)
        if error := manager.background_thread_status.fatal_error:
            raise EngineStoppedError(repr(error))
        outputs = [manager.output_router.output_queue.get_nowait() for _ in asks]
        return {
            each.request_id: Answer(each.generated_tokens, cached_tokens[each.request_id], each.error is not None)
            for each in outputs
        }

    def serve_a_crowd(self, *asks):
        offloader = offloading_manager.OffloadingManager
        with mock.patch.object(
            offloader, "offload_requests", autospec=True, side_effect=offloader.offload_requests
        ) as preempt:
            self.serve(*asks)
        return preempt.call_count

    def hang_up_on(self, ask):
        def cancel(original, engines_scheduler):
            if (state := engines_scheduler.active_requests.get(ask.name)) and state.generated_tokens:
                engines_scheduler.set_request_cancellation(ask.name)
            return original(engines_scheduler)

        manager = self._manager_with(ask)
        with faults.wrapped(scheduler.Scheduler, "clear_cancelled_requests", cancel):
            manager.start()
            manager.stop(keep_for_next_session=True)
        manager.output_router.output_queue.queue.clear()

    def serve_with_one_cache_key(self, first, second):
        with faults.colliding_cache_keys():
            for name in (first, second):
                self.serve(Ask(name, self.text(PAGE + 2), 2))

    def load_other_weights(self):
        self._model.load_state_dict(
            AutoModelForCausalLM.from_pretrained(tiny_model("llama", next(self.seeds))).state_dict()
        )

    def forget(self):
        if manager := getattr(self._model, "_cached_continuous_batching_manager", None):
            faults.empty_the_prefix_cache(manager.batch_processor.cache)
        self.findings()
