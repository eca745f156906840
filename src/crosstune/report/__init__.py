"""Shows progress and results."""
