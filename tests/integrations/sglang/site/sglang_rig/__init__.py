"""What the tests add to every process that an engine starts. This folder is on their path."""
