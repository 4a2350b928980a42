"""kvcanary against itself: the planned cases, the properties and the oracles of a default `kvcanary fuzz`."""
