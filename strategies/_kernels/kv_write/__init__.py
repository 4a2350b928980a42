"""Kernels that store new tokens' K and V in a paged cache."""
