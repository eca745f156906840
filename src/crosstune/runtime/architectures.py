"""Which GPUs and drivers run which code."""

from __future__ import annotations

# Jetsons. NVIDIA promises that their code runs on no other GPU, and that they run no other's.
_TEGRA = frozenset({"sm_53", "sm_62", "sm_72", "sm_87", "sm_88", "sm_101", "sm_110"})


def capability(architecture: str) -> int:
    """Returns the compute capability, such as 90 for sm_90."""
    return int(architecture.removeprefix("sm_"))


def overlaps_kernels(architecture: str) -> bool:
    """Whether its code waits for its inputs by itself, as AWAIT_INPUTS in `prelude.h` does."""
    return capability(architecture) >= 90


def runs_on(built_for: str, architecture: str) -> bool:
    """Code runs on later GPUs of its own generation, which is all but the last digit."""
    if _TEGRA & {built_for, architecture}:
        return built_for == architecture
    old, new = capability(built_for), capability(architecture)
    return old // 10 == new // 10 and old <= new


def driver_loads(driver: str, compiler: str) -> bool:
    """Both are versions of CUDA, such as 13.0. Only the first number has to be as high."""
    return int(driver.partition(".")[0]) >= int(compiler.partition(".")[0])
