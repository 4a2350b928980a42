"""vLLM 0.35.0 answers wrongly after a failed load: kvcanary run -- python examples/vllm_failed_load.py

vLLM 0.36.0 has mended this, and gives the right answer twice.
"""

import os
from typing import Any

from vllm import LLM, SamplingParams
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata

TRANSFER = {"kv_connector": "BrokenStore", "kv_connector_module_path": __name__, "kv_role": "kv_both"}
OPTIONS: dict[str, Any] = {"block_size": 16, "max_model_len": 128, "async_scheduling": False}
OPTIONS["kv_transfer_config"] = TRANSFER | {"kv_load_failure_policy": "recompute"}

offers: list[int] = []
failed_blocks: list[int] = []


class NoMetadata(KVConnectorMetadata):
    pass


class BrokenStore(KVConnectorBase_V1):
    """Offers to load a prompt's first tokens during its forward, and then reports that it could not."""

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        return offers.pop() if offers else 0, False

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        failed_blocks.extend(blocks.get_block_ids()[0][: num_external_tokens // 16])

    def build_connector_meta(self, scheduler_output: Any) -> NoMetadata:
        return NoMetadata()

    def get_block_ids_with_load_errors(self) -> set[int]:
        return {failed_blocks.pop() for _ in range(len(failed_blocks))}

    def do_nothing(self, *arguments: Any, **keywords: Any) -> None:
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = do_nothing


def answer(llm: LLM, prompt: list[int], offered: int) -> list[int]:
    llm.reset_prefix_cache()
    offers.append(offered)
    greedy = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
    return list(llm.generate({"prompt_token_ids": prompt}, greedy, use_tqdm=False)[0].outputs[0].token_ids)


if __name__ == "__main__":
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that both sides of the connector share the lists above
    model = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", **OPTIONS)
    words = model.get_tokenizer()
    text = words.encode("The password is marigold." + " It was a quiet day in the village." * 3 + " The password is")
    print("After a failed load: The password is" + words.decode(answer(model, text, offered=32)))
    print("With no load: The password is" + words.decode(answer(model, text, offered=0)))
