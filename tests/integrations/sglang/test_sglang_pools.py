"""Pools whose tokens are not rows, or that keep more than K and V."""

import pytest
from integrations.sglang.rig import ON_GPU, running, very_slow

pytestmark = [pytest.mark.slow, pytest.mark.skipif(ON_GPU, reason="these pools are put together for a CPU")]


@pytest.fixture(scope="module")
def shuffled(_environment):
    with running("llama", variables={"RIG_SHUFFLED_PAGES": "1"}, page_size=16) as engine:
        yield engine


def test_shuffled_pages_are_checked_whole(shuffled):
    assert "the values of 4 tensors of full attention whose tokens are not rows" in shuffled.coverage("not_covered")
    assert shuffled.serve_a_mix(6, stems=(20,), most_new=6)["cached_tokens"]
    assert shuffled.strike("stray_write_to_a_full_page", new_tokens=3) == ({"KV_CHANGED"}, set())


@pytest.mark.parametrize(
    ("kind", "tensors"),
    [("nvfp4", 12), ("mxfp8", 8), ("fp4 latent", 4), ("fp8 dsa", 3), ("minimax", 9), ("deepseek v4", 6)],
)
def test_damage_to_any_tensor_of_a_pool_is_found(shuffled, kind, tensors):
    found, missed = shuffled.ask("integrations.sglang.pools_inside.damage_each_tensor", kind)
    assert (len(found), missed) == (tensors, [])


@very_slow
def test_a_sparse_indexers_keys_are_checked_and_its_latents_recomputed():
    options = {"attention_backend": "triton", "page_size": 64, "chunked_prefill_size": 128}
    with running("deepseek_v2", variables={"RIG_INDEXER": "1"}, **options) as engine:
        assert "full latent attention, 4 tensors" in engine.coverage()
        assert engine.serve_a_mix(3, stems=(66,), most_new=4)["completion_tokens"]
        assert engine.recomputed() == 3
        assert engine.strike("stray_write_to_an_index_key", length=66, new_tokens=3) == ({"KV_CHANGED"}, set())
