"""Drives vLLM's scheduler with no model, for `kvcanary fuzz --engine vllm`."""
