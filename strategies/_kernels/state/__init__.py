"""Kernels that keep a recurrent state for each sequence: convolutions, scans and linear attention."""
