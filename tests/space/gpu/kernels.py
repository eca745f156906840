from benchmarks.random_kernels.gpu import *  # noqa: F403
