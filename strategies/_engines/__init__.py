"""Cases of a whole engine: workloads, state machines and simulations."""
