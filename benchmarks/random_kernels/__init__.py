"""Kernels of awkward sizes for each sketch. The tests and the GPU check draw from them."""
