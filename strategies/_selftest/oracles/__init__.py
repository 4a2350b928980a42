"""What judges a case: the reference, plain arithmetic, or a user's own function."""
