"""SGLang, in processes of its own."""

from contextlib import contextmanager
from typing import ClassVar

import pytest
from integrations.contract.driver import FACTORS_OF_V, PAGE, POOL_TOKENS, Answer, Ask, Driver, EngineStoppedError
from integrations.sglang import rig
from integrations.sglang.models import saved_model

_INSIDE = "integrations.contract.sglang_inside"
# The others have the same names in the rig.
_BUGS = {"wrong_token": "wrong_prompt"}
_BUGS |= {name: f"{_INSIDE}.{name}" for name in ("broken_canary", "nan_in_the_dummy_slot", *FACTORS_OF_V)}


class SglangDriver(Driver):
    own_bugs: ClassVar = {"foreign_slot": "MISPLACED", "early_free": "FREED"}
    steps_past_the_end = 1
    refusal = "cannot check a sliding-window pool with poison"

    @classmethod
    @contextmanager
    def running(cls, mode="log", options="", unguardable=False):
        if unguardable:
            engine = rig.running("gemma2", mode, f"poison=1,{options}", swa_full_tokens_ratio=1.0)
        else:
            engine = rig.running("llama", mode, options, max_total_tokens=POOL_TOKENS, schedule_conservativeness=0.01)
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(rig.SITE)
            for name, value in rig.environment().items():
                patch.setenv(name, value)
            try:
                with engine as started:
                    yield cls(started)
            except rig.EngineDiedError as error:
                raise EngineStoppedError(str(error)) from None

    def _together(self, asks, bug=None, **sampling):
        """The rig plants the bug that a request's id names."""
        ids = {"victim": f"victim:{_BUGS.get(bug, bug)}"} if bug else {}
        requests = [
            self.rig.request(ids.get(ask.name, ask.name), ask.prompt, ask.new_tokens, ask.salt, **sampling)
            for ask in asks
        ]
        try:
            if len({ask.salt for ask in asks}) > 1:  # one batch cannot hold requests with and without a salt
                return self.rig.ask("staggered", requests, 4)
            return self.rig.ask("together", requests)
        except rig.EngineDiedError:
            raise EngineStoppedError(self.rig.log()) from None

    def serve(self, *asks, bug=None):
        answers = {}
        for ask, output in zip(asks, self._together(asks, bug), strict=True):
            about = output["meta_info"]
            failed = about["finish_reason"]["type"] == "abort"
            answers[ask.name] = Answer(output["output_ids"], about.get("cached_tokens", 0), failed)
        return answers

    def serve_a_crowd(self, *asks):
        # SGLang keeps room for the whole of a request that ignores the end of text.
        return sum(each["meta_info"]["num_retractions"] for each in self._together(asks, ignore_eos=False))

    def hang_up_on(self, ask):
        self.rig.ask("hang_up", self.rig.request(ask.name, ask.prompt, ask.new_tokens))

    def serve_with_one_cache_key(self, first, second):
        prompt = self.text(PAGE + 2)
        for name in (first, second):
            self.serve(Ask(name, prompt, 1, salt=f"leaky secret of the {name}"))

    def load_other_weights(self):
        assert self.rig.ask("new_weights", saved_model("llama", next(self.seeds)), False)

    def findings(self):
        return [(reason, request and request.partition(":")[0]) for reason, request in self.rig.findings()]
