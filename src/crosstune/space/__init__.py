"""Sketches: the programs that a kernel can become."""
