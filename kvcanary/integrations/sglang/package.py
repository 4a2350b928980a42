"""Which SGLang is tested. Unlike release.py, this can be imported whatever is installed."""

from kvcanary.serving.versions import Release

SGLANG = Release("sglang", "1.0.1", "docs/vllm-sglang.md has the recipe for an install without a GPU")
