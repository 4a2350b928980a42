"""Which releases of vLLM the adapter knows. This imports nothing of vLLM, so it can name one that fails to load."""

from kvcanary.serving.versions import Release

VLLM = Release("vllm", "0.35.0 and 0.36.0", "docs/vllm-sglang.md has the recipe for an install without a GPU")
