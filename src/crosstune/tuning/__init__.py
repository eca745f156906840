"""One tuning run, from its options to its result."""
