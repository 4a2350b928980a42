"""Drives SGLang's caches with no model, for `kvcanary fuzz --engine sglang`."""
