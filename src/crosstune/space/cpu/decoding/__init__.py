"""The sketches of a language model's kernels."""
