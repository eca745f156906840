"""Writes the folder for `check`: its code, its kernels, and CPU candidates that are built here."""

import argparse
import json
import random
import shutil
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import platformdirs

import crosstune
from benchmarks.corpus.kernels import cpu_practice_kernels, gpu_practice_kernels
from benchmarks.gpu import cpu_threads
from benchmarks.gpu.candidates import WORK
from benchmarks.random_kernels.gpu import CASES, space_for
from crosstune.kernel.types import Kernel
from crosstune.knowledge import policy
from crosstune.knowledge.base import shipped
from crosstune.measure.host import absent_device
from crosstune.records import codec
from crosstune.search.seeds import sample_around
from crosstune.sites.bundle import write_bundle
from crosstune.sites.runner import LiveRunner
from crosstune.space.candidates import Space

DEVICE = absent_device("cuda:sm_90")
_AWKWARD = 30  # Of each case.
_CPU_KERNELS, _PER_KERNEL = 90, 12


def awkward_kernels(count: int) -> list[Kernel]:
    rng = random.Random(0)
    return [space_for(case, DEVICE, rng).kernel for _ in range(count) for case in CASES]


def write(folder: Path, **work: Iterable[Kernel]) -> None:
    """CPU bundles that are there already stay."""
    here, skip = Path(__file__).parent, shutil.ignore_patterns("__pycache__")
    sources = {package.__name__: package.__path__[0] for package in (crosstune, platformdirs)}
    for name, source in (sources | {"benchmarks/gpu": here}).items():
        shutil.rmtree(folder / name, ignore_errors=True)
        shutil.copytree(source, folder / name, ignore=skip)
    shutil.copy(here.parent / "__init__.py", folder / "benchmarks")
    shutil.copy(here / "start.py", folder / "check.py")
    encoded = {name: list(map(codec.encode_kernel, kernels)) for name, kernels in work.items()}
    (folder / WORK).write_text(json.dumps(encoded))


def write_cpu_bundle(path: Path, target: str, threads: int, kernels: Sequence[Kernel]) -> None:
    """For each kernel, candidates near its first choices and others from anywhere."""
    device, rng = absent_device(target, threads), random.Random(threads)
    initialiser = policy.trained_policy(shipped(), 0, "cpu").initialiser

    def batches(runner: LiveRunner):
        for kernel in kernels:
            firsts = initialiser(space := Space(kernel, device))
            others = sample_around(space, firsts[0], _PER_KERNEL, rng)
            chosen = list(dict.fromkeys([*firsts, *others]))[: _PER_KERNEL + 2]
            yield runner.library([(kernel, candidate) for candidate in chosen])

    with LiveRunner(device) as runner, path.open("wb") as file:
        write_bundle(file, runner.setup, runner.versions, batches(runner), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--cpu", metavar="TARGET", help="also build CPU candidates, for this target"
    )
    arguments = parser.parse_args()
    if (folder := arguments.folder).exists() and not (folder / WORK).exists():
        sys.exit(f"{folder} is not from an earlier run, and would be replaced. Name another.")
    write(folder, awkward=awkward_kernels(_AWKWARD), practice=gpu_practice_kernels(DEVICE))
    for threads in cpu_threads.THREADS if arguments.cpu else ():
        kernels = cpu_practice_kernels(absent_device(arguments.cpu))
        chosen = random.Random(threads).sample(kernels, _CPU_KERNELS)
        write_cpu_bundle(folder / cpu_threads.bundle_name(threads), arguments.cpu, threads, chosen)
    size = sum(path.stat().st_size for path in folder.rglob("*"))
    print(
        f"Wrote {folder}: {size / 2**20:.1f} MiB. Beside a GPU, run `python3 check.py OUT` in it."
    )


if __name__ == "__main__":
    main()
