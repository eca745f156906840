"""BERT-base's matrix products in float16, beside cuBLAS."""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.gpu.candidates import tuning
from crosstune.check.accuracy import relative_error
from crosstune.compiler.backends import BACKENDS
from crosstune.kernel.types import Kernel, Operand
from crosstune.measure.compare import compare
from crosstune.runtime import cuda
from crosstune.runtime.architectures import overlaps_kernels
from crosstune.runtime.modules import Modules
from crosstune.space.candidates import phase_symbols, plan_for

LAYERS = (768, 768), (768, 2304), (768, 3072), (3072, 768)  # Depth and columns.
ROWS = 128, 4096

_ROUNDS = 7
_COLD_BYTES = 250 << 20
_MOST_ERROR = 1e-3


def product_kernel(rows: int, depth: int, columns: int) -> Kernel:
    weight = Operand((depth, columns), (1, depth), "float16", constant=True)
    x, y = (Operand.dense((rows, n), "float16") for n in (depth, columns))
    attrs = (("precision", "float16"),)
    return Kernel("matmul", (x, weight), y, attrs, flops=2 * rows * depth * columns)


def rows(folder: Path, seconds: float) -> Iterator[tuple[str, dict]]:
    """The search has the seconds, half for each count of rows."""
    for count in ROWS:
        deadline = time.monotonic() + seconds / len(ROWS)
        kernels = {(count, *layer): product_kernel(count, *layer) for layer in LAYERS}
        with tuning(kernels.values()) as (tuner, runner, model):
            tuner.start(lambda: False)
            tuner.search(model, deadline, lambda: False)
            for sizes, kernel in kernels.items():
                task = tuner.tasks[kernel]
                candidates = {"ours": task.leader(), "first": task.first_choices()[0]}
                row = {"trials": task.trials, "sketch": task.leader().sketch}
                row |= {"decisions": dict(task.leader().decisions)}
                yield (
                    "x".join(map(str, sizes)),
                    row | _beside_cublas(sizes, task, candidates, runner),
                )


def _beside_cublas(sizes, task, candidates: dict, runner) -> dict:
    """Each side runs back to back in one graph, on the same memory, with weights that are cold."""
    from benchmarks.gpu import peers

    kernel, device, gpu = task.kernel, task.space.device, cuda.open_gpu()
    count = _COLD_BYTES // (2 * kernel.inputs[1].span)
    theirs, x, weights, result = peers.products(*sizes, count)
    objects = [runner.objects({kernel: candidate})[0] for candidate in candidates.values()]
    modules, calls, kept = Modules(gpu, BACKENDS["gpu"].link(device, objects)), {}, []
    for name, candidate in candidates.items():
        program = plan_for(kernel, device, candidate).program()
        symbols = phase_symbols(kernel, candidate, len(program.phases))
        kept.append(gpu.allocate(4 * program.shared_floats))
        launches = [
            cuda.GpuLaunch(
                modules.function(symbol),
                *(phase.tasks, phase.threads, phase.shared_bytes),
                [0, kept[-1].address, *(tensor.data_ptr() for tensor in (result, x, weight))],
                overlaps_kernels(device.isa),
            )
            for weight in weights
            for symbol, phase in zip(symbols, program.phases, strict=True)
        ]
        calls[name] = gpu.graph(launches)
    calls |= theirs
    exact, errors = (x.double() @ weights[-1].double().T).cpu().numpy(), {}
    for name, call in calls.items():
        result.zero_().cpu()
        call()
        errors[name] = relative_error([result.cpu().numpy().astype(np.float64)], [exact])
    comparison = compare(calls, _ROUNDS)
    peer = min(theirs, key=comparison.latency_s)
    return {
        "latency_s": comparison.latency_s("ours") / count,
        "speedup": comparison.speedup("ours", peer),
        "search_gain": comparison.speedup("ours", "first"),
        "error": errors["ours"],
        "peer_error": errors[peer],
    } | ({} if errors["ours"] < _MOST_ERROR else {"fault": "it is wrong"})
