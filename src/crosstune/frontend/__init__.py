"""A model from any source becomes a graph, or a clear refusal."""
