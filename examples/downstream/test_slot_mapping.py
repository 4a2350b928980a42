from hypothesis import given
from my_engine import slot_mapping

from kvcanary.strategies import batches


@given(batches(padding=False, trees=False))
def test_slot_mapping(case):
    vllm = case.to_vllm()
    ours = slot_mapping(vllm["block_table"], vllm["query_start_loc"], vllm["positions"], case.page_size)
    assert ours.tolist() == vllm["slot_mapping"].tolist()
