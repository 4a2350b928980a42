"""vLLM 0.36.0 dies of a device-side assert with a draft model. It needs a GPU, and does not use kvcanary.

    python examples/vllm_skipped_drafts.py [MODEL]

A step in which no request can use a draft leaves -1 in the drafter's buffer of tokens. If the next batch is smaller,
and is padded to the size of a CUDA graph, its padding rows look that token up in the embedding.
"""

import sys

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    llm = LLM(
        model,
        speculative_config={"method": "draft_model", "model": model, "num_speculative_tokens": 2},
        compilation_config={"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [4, 16, 64]},
        max_model_len=256,
        max_num_seqs=16,
        kv_cache_memory_bytes=200 << 20,
        gpu_memory_utilization=0.02,
    )
    for count in range(1, 16):
        llm.generate(["Is this the last token?"] * 16, SamplingParams(max_tokens=1), use_tqdm=False)
        llm.generate(["Count to ten: one, two,"] * count, SamplingParams(max_tokens=8), use_tqdm=False)
        print(f"A batch of {count} is served, after sixteen requests that needed no drafts.", flush=True)
