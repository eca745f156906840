"""Sketches for CPUs with vector instructions, and the pieces that they share."""
