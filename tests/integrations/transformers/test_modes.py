"""Every mode of the engine is clean. GPU-only ones run here on stand-ins for streams, graphs and pinned memory."""

import pytest
from integrations.transformers.checks import check_clean
from integrations.transformers.rig import KINDS, Setup, generate


def tokens(outputs):
    return {name: output.generated_tokens for name, output in outputs.items()}


@pytest.mark.parametrize("kind", KINDS)
def test_preemption_is_clean_and_the_output_unchanged(kind):
    assert tokens(check_clean(Setup(kind))) == tokens(generate(Setup(kind)))


@pytest.mark.parametrize("kind", KINDS)
def test_forks(kind):
    check_clean(Setup(kind), samples=2)


@pytest.mark.parametrize("kind", ["full", "hybrid"])
def test_offload(kind):
    check_clean(Setup(kind, offload=True))


@pytest.mark.parametrize("kind", KINDS)
def test_graphs_with_async_batching(kind):
    check_clean(Setup(kind, graphs=True, asynchronous=True))


@pytest.mark.parametrize("graphs", [False, True])
def test_decoding_through_the_block_table(graphs):
    assert tokens(check_clean(Setup(block_table=True, graphs=graphs))) == tokens(generate(Setup()))
