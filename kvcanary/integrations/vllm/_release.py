"""Which vLLM this is, and which of its engines."""

from typing import Any

from kvcanary.serving.versions import Release

from . import TESTED_VERSION

VLLM = Release("vllm", TESTED_VERSION, "docs/vllm-sglang.md has the recipe for an install without a GPU")


def engine_key(config: Any) -> str:
    """The same in a scheduler and in its workers. Every engine of a dense model has `data_parallel_rank` 0."""
    return f"vllm-{config.instance_id}-{config.parallel_config.data_parallel_index}"
