"""Which SGLang this is."""

from kvcanary.serving.versions import Release

from . import TESTED_VERSION

SGLANG = Release("sglang", TESTED_VERSION, "docs/vllm-sglang.md has the recipe for an install without a GPU")
