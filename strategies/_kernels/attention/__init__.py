"""Attention kernels, which read a paged KV cache."""
