"""Cases of one step: batches, layouts, faults and capacities."""
