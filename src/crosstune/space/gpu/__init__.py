"""Sketches for GPUs. Each writes C that compiles as CUDA and as OpenCL."""
