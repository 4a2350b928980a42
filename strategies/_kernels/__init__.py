"""Checks of users' own kernels. Each kind has a package, with its probes and the cases that a campaign tries."""
