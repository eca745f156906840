"""Runs TVM's own tuner on an ONNX model, with its default search and XGBoost.

    python -m benchmarks.stock_metaschedule MODEL.onnx TRIALS WORK_DIR

It has two repairs, without which it uses half the cores and can time out every build.
"""

import importlib
import os
import sys
import types
from pathlib import Path

THREADS = len(os.sched_getaffinity(0))


def load_only_x86_intrinsics():
    """The package's __init__ registers every back end's intrinsics, in each new worker."""
    import tvm.s_tir

    package = types.ModuleType("tvm.s_tir.tensor_intrin")
    package.__path__ = [str(Path(tvm.s_tir.__path__[0], "tensor_intrin"))]
    sys.modules[package.__name__] = package
    importlib.import_module("tvm.s_tir.tensor_intrin.x86")


def main(path: str, trials: str, work_dir: str) -> None:
    os.environ["TVM_NUM_THREADS"] = str(THREADS)
    import onnx
    import tvm
    from tvm import relax
    from tvm.relax.frontend.onnx import from_onnx
    from tvm.s_tir import meta_schedule as ms

    load_only_x86_intrinsics()
    cpu = tvm.target.codegen.llvm_get_system_cpu()
    target = tvm.target.Target({"kind": "llvm", "mcpu": cpu, "num-cores": THREADS})
    passes = relax.transform
    with target:
        mod = passes.DecomposeOpsForInference()(from_onnx(onnx.load(path)))
        mod = relax.get_pipeline("zero")(passes.CanonicalizeBindings()(mod))
        mod = passes.AttachAttrLayoutFreeBuffers()(mod)
        builder = ms.builder.LocalBuilder(max_workers=THREADS, initializer=load_only_x86_intrinsics)
        ms.relax_integration.tune_relax(
            mod, {}, target, work_dir, int(trials), builder=builder, seed=0
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
