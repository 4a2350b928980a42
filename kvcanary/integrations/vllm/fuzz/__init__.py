"""Drives vLLM's scheduler with no model, for `kvcanary fuzz --engine vllm`."""

RELEASE = "0.36.0"  # the one that this is tested on. Any other is accepted if a short workload runs on it
