"""A model from any source becomes one Relax module, or a clear refusal."""
