"""Checks on other people's attention and KV-write kernels: their cases, the probes, and the naming of a wrong read."""
