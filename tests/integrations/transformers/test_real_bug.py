"""A bug that nobody planted. In 5.17 with async batching, a prompt that is wholly cached has its next page, still
being filled, marked complete. Two such requests that sample the same first token then share that page."""

import pytest
import torch
from integrations.transformers.rig import CPU, HAS_SECTORS, Setup, running_on, tiny_model
from transformers import GenerationConfig

from kvcanary import Reason
from kvcanary.integrations.transformers import attach

PROMPT = [1, 0, 1, 1]  # one whole page


def wrong_by(model, output):
    """How far the engine's log-probabilities are from those of a plain forward with no cache."""
    tokens = torch.tensor([PROMPT + output.generated_tokens], device=model.device)
    with torch.no_grad():
        plain = model(tokens).logits[0, len(PROMPT) - 1 : -1].log_softmax(-1).gather(1, tokens[0, len(PROMPT) :, None])
    return float((plain[:, 0].cpu() - torch.tensor(output.logprobs)).abs().max())


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("where", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_canary_alarms_exactly_when_the_output_is_wrong(where, asynchronous, kvcanary_device):
    device = CPU if where == "cpu" else kvcanary_device
    model = tiny_model("full", device, vocab_size=2, initializer_range=0.1, eos_token_id=None)
    config = Setup(asynchronous=asynchronous).config()
    config.return_logprobs = True
    sampling = GenerationConfig(do_sample=True, top_k=None, max_new_tokens=6, eos_token_id=-1)
    with running_on(device), attach(mode="log") as canary:
        outputs = model.generate_batch([PROMPT] * 20, sampling, config, warmup=False)
    wrong = max(wrong_by(model, output) for output in outputs.values()) > 1e-3
    reasons = {violation.reason for violation in canary.report().violations}
    assert wrong == bool(reasons) == (Reason.WRITE_CONFLICT in reasons) == (asynchronous and not HAS_SECTORS)
