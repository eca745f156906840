"""Whether a whole model is right: inputs to try, the reference, and the comparison."""
