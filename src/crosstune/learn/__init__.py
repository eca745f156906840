"""Features, cost models, samplers, transfer and metrics."""
