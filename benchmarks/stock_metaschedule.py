"""Runs TVM's own tuner on an ONNX model, with its default search.

    python -m benchmarks.stock_metaschedule MODEL.onnx TRIALS WORK_DIR [xgb|mamba]

It has two repairs, without which it uses half the cores and can time out every build.
"""

import importlib
import json
import os
import shutil
import subprocess
import sys
import time
import types
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.outputs import first_mismatch

THREADS = len(os.sched_getaffinity(0))

_RECORDS, _KERNELS, _TIMES = "database_tuning_record.json", "database_workload.json", "times.json"
_ALL_RECORDS, _ENDED = "all.json", "batches.json"
_CHECKPOINTS = 7


def load_only_x86_intrinsics():
    """The package's __init__ registers every back end's intrinsics, in each new worker."""
    import tvm.s_tir

    package = types.ModuleType("tvm.s_tir.tensor_intrin")
    package.__path__ = [str(Path(tvm.s_tir.__path__[0], "tensor_intrin"))]
    sys.modules[package.__name__] = package
    importlib.import_module("tvm.s_tir.tensor_intrin.x86")


def _prepared(path: str | Path):
    """The module of fused kernels, and the target."""
    os.environ["TVM_NUM_THREADS"] = str(THREADS)
    import onnx
    import tvm
    from tvm import relax
    from tvm.relax.frontend.onnx import from_onnx

    load_only_x86_intrinsics()
    cpu = tvm.target.codegen.llvm_get_system_cpu()
    target = tvm.target.Target({"kind": "llvm", "mcpu": cpu, "num-cores": THREADS})
    passes = relax.transform
    with target:
        mod = passes.DecomposeOpsForInference()(from_onnx(onnx.load(path)))
        mod = relax.get_pipeline("zero")(passes.CanonicalizeBindings()(mod))
        return passes.AttachAttrLayoutFreeBuffers()(mod), target


def main(path: str, trials: str, work_dir: str, cost_model: str = "xgb") -> None:
    """After each batch, it adds the trials so far and the `time.monotonic()` to a file."""
    mod, target = _prepared(path)
    from tvm.ir.utils import derived_object
    from tvm.s_tir import meta_schedule as ms

    @derived_object
    class Clock(ms.measure_callback.PyMeasureCallback):
        def apply(self, *_) -> None:
            made = len(Path(work_dir, _RECORDS).read_text().splitlines())
            with Path(work_dir, _TIMES).open("a") as file:
                print(json.dumps([made, time.monotonic()]), file=file)

    if cost_model == "mamba":
        from crosstune.integrations.metaschedule import MambaModel

        cost_model = MambaModel()
    with target:
        ms.relax_integration.tune_relax(
            *(mod, {}, target, work_dir, int(trials)),
            builder=ms.builder.LocalBuilder(
                max_workers=THREADS, initializer=load_only_x86_intrinsics
            ),
            cost_model=cost_model,
            measure_callbacks=[*ms.MeasureCallback.create("default"), Clock()],
            seed=0,
        )


def run(path: Path, trials: int, cost_model: str, folder: Path) -> list[tuple[int, float]]:
    """In a process of its own. Gives the trials and the seconds after each batch."""
    start = time.monotonic()
    command = [sys.executable, "-m", __name__, path, str(trials), folder, cost_model]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    batches = map(json.loads, (folder / _TIMES).read_text().splitlines())
    return [(made, clock - start) for made, clock in batches]


def spread(batches: list[tuple[int, float]], kernels: int) -> list[tuple[int, float]]:
    """Evenly, from the end of the first round: until then, some kernel has no schedule."""
    whole = batches[kernels - 1 :] or batches[-1:]
    places = (round(i * (len(whole) - 1) / (_CHECKPOINTS - 1)) for i in range(_CHECKPOINTS))
    return [whole[place] for place in dict.fromkeys(places)]


def search(path: Path, trials: int, cost_model: str, folder: Path) -> None:
    """Leaves a run in `folder`, unless one has ended there already."""
    if not (folder / _ENDED).exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        batches = run(path, trials, cost_model, folder)
        (folder / _RECORDS).rename(folder / _ALL_RECORDS)
        (folder / _ENDED).write_text(json.dumps(batches))


def checkpoints(source, folder: Path) -> Iterator[tuple[int, float, Callable[[], object]]]:
    """The trials, the seconds with the build, and a checked call, at points along a search."""
    batches = json.loads((folder / _ENDED).read_text())
    mod, target = _prepared(source.path)
    import tvm

    from crosstune.check import reference
    from crosstune.check.inputs import sample_inputs

    inputs, passes = sample_inputs(source, 0), tvm.relax.transform
    expected = reference.onnxruntime_call(source, inputs, THREADS)()
    lines = (folder / _ALL_RECORDS).read_text().splitlines(keepends=True)
    for made, seconds in spread(batches, len((folder / _KERNELS).read_text().splitlines())):
        (folder / _RECORDS).write_text("".join(lines[:made]))
        start = time.monotonic()
        with target:
            tuned = passes.MetaScheduleApplyDatabase(str(folder))(mod)
            tuned = passes.FoldConstant()(passes.SplitLayoutRewritePreproc()(tuned))
        machine = tvm.relax.VirtualMachine(tvm.compile(tuned, target), tvm.cpu())
        seconds += time.monotonic() - start
        call = partial(machine["main"], *map(tvm.runtime.tensor, inputs.values()))
        outputs = [x.numpy() for x in (call() if len(expected) > 1 else [call()])]
        if mismatch := first_mismatch(source.output_names, outputs, expected):
            sys.exit(f"MetaSchedule's {source.name}: {mismatch}")
        yield made, seconds, call


if __name__ == "__main__":
    main(*sys.argv[1:])
