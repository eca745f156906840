from benchmarks.random_kernels.cpu import *  # noqa: F403
