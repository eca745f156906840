"""Writes the folder for `check`: its code, its work, and PTX for a machine without a compiler."""

import argparse
import json
import random
import shutil
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import platformdirs

import crosstune
from benchmarks.corpus.networks import practice_kernels
from benchmarks.gpu import check, networks, prebuilt
from crosstune.check.inputs import sample_inputs
from crosstune.compiler import cuda_toolchain
from crosstune.compiler.objects import CudaCompiler
from crosstune.frontend.importer import import_network
from crosstune.frontend.source import open_model
from crosstune.frontend.zoo import ZOO
from crosstune.knowledge import policy
from crosstune.knowledge.base import shipped
from crosstune.measure.host import absent_device
from crosstune.records import codec
from crosstune.runtime.cpu import usable_cores
from crosstune.sites.payload import numpy_wheel
from crosstune.space.candidates import Space

# Its shared memory is the least of the GPUs that can run its PTX.
DEVICE = absent_device("cuda:sm_86")
_PTX = "compute_80"
_SAMPLED = 80


def describe(models: dict[str, str], practice) -> dict:
    sources = {name: open_model(model) for name, model in models.items()}
    return {
        "practice": list(map(codec.encode_kernel, practice)),
        "networks": {
            name: networks.encode(source, import_network(source, True), sample_inputs(source, 0))
            for name, source in sources.items()
        },
    }


def to_build(work: dict, sampled: int) -> dict:
    """The first choice for each kernel that is timed beside a peer, and random ones for others."""
    rng, initialiser = random.Random(0), policy.trained_policy(shipped("gpu"), 0, "gpu")[1]
    needed = [codec.decode_kernel(k) for own in work["networks"].values() for k in own["kernels"]]
    needed += [check.product_kernel(*sizes) for sizes in check.PRODUCTS]
    chosen = {kernel: initialiser(Space(kernel, DEVICE))[:1] for kernel in needed}
    for kernel in map(codec.decode_kernel, rng.choices(work["practice"], k=sampled)):
        chosen.setdefault(kernel, []).append(Space(kernel, DEVICE).sample(rng))
    return chosen


def write(folder: Path, work: dict, chosen: dict, build) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    here, skip = Path(__file__).parent, shutil.ignore_patterns("__pycache__")
    for package in (crosstune, platformdirs):
        shutil.copytree(package.__path__[0], folder / package.__name__, ignore=skip)
    shutil.copytree(here, folder / "benchmarks" / "gpu", ignore=skip)
    shutil.copy(here.parent / "__init__.py", folder / "benchmarks")
    shutil.copy(here / "start.py", folder / "check.py")
    listed = {k.key: list(map(codec.encode_candidate, own)) for k, own in chosen.items()}
    (folder / check.WORK).write_text(json.dumps(work | {"prebuilt": listed}))
    programs = list(dict.fromkeys((k, candidate) for k, own in chosen.items() for candidate in own))
    sources = [CudaCompiler(DEVICE).source(*program) for program in programs]
    with (
        zipfile.ZipFile(folder / prebuilt.ARCHIVE, "w", zipfile.ZIP_DEFLATED) as archive,
        ThreadPoolExecutor(usable_cores()) as pool,
    ):
        for program, code in zip(programs, pool.map(build, sources), strict=True):
            archive.writestr(prebuilt.member(*program), code)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if folder.exists() and not (folder / check.WORK).exists():
        sys.exit(f"{folder} is not from an earlier run, and would be replaced. Name another.")
    models = {name: f"zoo:{name}" for name in ZOO}
    work, compiler = describe(models, practice_kernels(DEVICE)), cuda_toolchain.compiler()
    write(folder, work, to_build(work, _SAMPLED), lambda source: compiler.compile(source, _PTX))
    name, wheel = numpy_wheel("3.12", "x86_64")
    (folder / name).write_bytes(wheel)
    size = sum(path.stat().st_size for path in folder.rglob("*"))
    print(
        f"Wrote {folder}: {size / 2**20:.1f} MiB. Beside a GPU, run `python3 check.py OUT` in it."
    )


if __name__ == "__main__":
    main()
