"""Kernels that copy whole pages from one cache to another."""
