"""Checks and times the CUDA back end on this machine's GPU, beside PyTorch if that is installed.

It writes records.log.gz, for `crosstune data import`, and summary.json. It searches if it finds a
CUDA compiler, and otherwise times the candidates that were built for it.
"""

import argparse
import importlib.util
import json
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

import crosstune
from benchmarks.gpu import networks, prebuilt
from crosstune.compiler import backends, cuda_toolchain
from crosstune.compiler.assemble import Variant, write_artifact
from crosstune.kernel.labels import kernel_label
from crosstune.kernel.types import Kernel, Operand
from crosstune.measure.compare import compare
from crosstune.measure.host import host_device
from crosstune.records import codec
from crosstune.records.logs import results
from crosstune.records.store import Store
from crosstune.records.types import Status
from crosstune.runtime import cuda
from crosstune.runtime.modules import Modules
from crosstune.search import collection, tournament
from crosstune.search.initialisers import by_estimate
from crosstune.search.tuner import Tuner
from crosstune.sites.runner import LiveRunner
from crosstune.space.candidates import phase_symbols, plan_for

VERSION = 1
WORK = "work.json"
PARTS = {"practice": 0.25, "products": 0.15, "networks": 0.6}  # Shares of the time.
# BERT-base's on 128 tokens: rows, depth and columns.
PRODUCTS = ((128, 768, 768), (128, 768, 2304), (128, 768, 3072), (128, 3072, 768))

_TOLERANCE = 1e-4  # Of the largest output.
_ROUNDS = 7
_COLD_BYTES = 400 << 20


def product_kernel(rows: int, depth: int, columns: int) -> Kernel:
    inputs = Operand.dense((rows, depth)), Operand.dense((depth, columns), constant=True)
    flops = 2 * rows * depth * columns
    return Kernel("matmul", inputs, Operand.dense((rows, columns)), flops=flops)


def _never() -> bool:
    return False


class ByEstimate:
    """The cost model where there is no PyTorch."""

    def score(self, candidates):
        return -np.log([features.derived["estimate_us"] for features in candidates])

    def fit(self, records, steps):
        pass


class Check:
    def __init__(self, work: dict, device, runner, store, searches: bool, peers) -> None:
        self._work, self._device, self._runner, self._store = work, device, runner, store
        self._searches, self._peers = searches, peers

    def _tuner(self, kernels):
        """And a cost model, which has learnt nothing from the other parts."""
        model, initialiser = ByEstimate(), by_estimate if self._searches else self._prebuilt
        if self._searches and all(map(importlib.util.find_spec, ("torch", "safetensors"))):
            from crosstune.knowledge import policy
            from crosstune.knowledge.base import shipped

            model, initialiser = policy.trained_policy(shipped("gpu"), 0, "gpu")
        tuner = Tuner(kernels, self._device, self._runner, self._store, initialiser=initialiser)
        return tuner, model

    def _prebuilt(self, space):
        candidates = map(codec.decode_candidate, self._work["prebuilt"].get(space.kernel.key, ()))
        return [candidate for candidate in candidates if candidate in space]

    def _tuned(self, kernels, deadline: float) -> Tuner:
        tuner, model = self._tuner(kernels)
        tuner.start(_never)
        if self._searches and time.monotonic() < deadline:
            tuner.search(model, deadline, _never)
        return tuner

    def practice(self, deadline: float) -> dict:
        """Kernels of no test network, whose records may train a cost model."""
        kernels = map(codec.decode_kernel, self._work["practice"])
        if not self._searches:
            built = (kernel for kernel in kernels if kernel.key in self._work["prebuilt"])
            return {"trials": self._tuned(dict.fromkeys(built, 1), deadline).trials}
        tuner, model = self._tuner(dict.fromkeys(kernels, 1))
        collection.collect_records(
            tuner, model, time.time_ns(), lambda: time.monotonic() > deadline
        )
        return {"trials": tuner.trials, "noise": collection.noise(tuner.records)}

    def products(self, deadline: float) -> dict:
        kernels = {sizes: product_kernel(*sizes) for sizes in PRODUCTS}
        tuner, found = self._tuned(dict.fromkeys(kernels.values(), 1), deadline - 8), {}
        for sizes, kernel in kernels.items():
            task = tuner.tasks[kernel]
            row = {"trials": task.trials, "latency_s": task.latency_s()}
            row["decisions"] = dict(task.leader().decisions)
            if self._peers:
                row |= self._beside_cublas(sizes, kernel, task.leader())
            found["x".join(map(str, sizes))] = row
        return found

    def _beside_cublas(self, sizes, kernel, candidate) -> dict:
        """Both run back to back in one graph, on the same memory, with weights that are cold."""
        calls = _COLD_BYTES // (4 * kernel.inputs[1].span)
        theirs, a, weights, result = self._peers.products(*sizes, calls)
        gpu, program = cuda.open_gpu(), plan_for(kernel, self._device, candidate).program()
        objects = self._runner.objects({kernel: candidate})
        code = backends.BACKENDS["gpu"].link(self._device, objects)
        modules, scratch = Modules(gpu, code), gpu.allocate(4 * program.shared_floats)
        symbols = phase_symbols(kernel, candidate, len(program.phases))
        ours = gpu.graph(
            [
                cuda.GpuLaunch(
                    modules.function(symbol),
                    *(phase.tasks, phase.threads, phase.shared_bytes),
                    [0, scratch.address, *(x.data_ptr() for x in (result, a, weight))],
                )
                for weight in weights
                for symbol, phase in zip(symbols, program.phases, strict=True)
            ]
        )
        theirs()
        expected = result.cpu().numpy()
        result.zero_().cpu()
        ours()
        comparison = compare({"ours": ours, "cublas": theirs}, _ROUNDS)
        ours()
        return {
            "error": _error([result.cpu().numpy()], [expected]),
            "latency_s": comparison.latency_s("ours") / calls,
            "speedup": {"cublas": comparison.speedup("ours", "cublas")},
        }

    def networks(self, deadline: float) -> dict:
        found = {}
        for done, (name, data) in enumerate(self._work["networks"].items()):
            share_s = (deadline - time.monotonic()) / (len(self._work["networks"]) - done)
            found[name] = self._network(name, data, time.monotonic() + share_s - 8)
        return found

    def _network(self, name: str, data: dict, deadline: float) -> dict:
        start, portable = time.monotonic(), networks.decode(data)
        source, network, inputs = portable
        tuner = self._tuned(network.kernels, deadline)
        tuner.set_winners(tournament.tournament(network, tuner.tasks, self._runner, 2.0, _never))
        winners = {kernel: task.leader() for kernel, task in tuner.tasks.items()}
        with tempfile.NamedTemporaryFile() as file:
            objects = self._runner.objects(winners)
            write_artifact(file, [Variant(source, network, inputs)], self._device, winners, objects)
            file.flush()
            ours = partial(crosstune.load(file.name).run, None, inputs)
        tuning_s = time.monotonic() - start
        error = _error(ours(), networks.outputs_by_numpy(portable))
        theirs = self._peers.network_calls(name, inputs) if self._peers else {}
        comparison = compare({"ours": ours, **theirs}, _ROUNDS)
        return {
            "trials": tuner.trials,
            "tuning_s": tuning_s,
            "error": error,
            "latency_s": comparison.latency_s("ours"),
            "kernels_s": tuner.latency_s(),
            "speedup": {peer: comparison.speedup("ours", peer) for peer in theirs},
        }


def _error(actual, expected) -> float:
    pairs = zip(actual, expected, strict=True)
    return float(
        np.max([np.abs(ours - theirs).max() / np.abs(theirs).max() for ours, theirs in pairs])
    )


def _peers():
    if not importlib.util.find_spec("torch"):
        return None
    from benchmarks.gpu import peers

    return peers if peers.torch.cuda.is_available() else None


def faults(summary: dict) -> list[str]:
    rows = {**summary.get("products", {}), **summary.get("networks", {})}
    wrong = (name for name, row in rows.items() if not row.get("error", 0) <= _TOLERANCE)
    return [*summary["failures"], *(f"{name} is wrong" for name in wrong)]


def run(folder: Path, out: Path, seconds: float, parts: list[str], searches: bool) -> dict:
    """The files are rewritten after each part."""
    deadline, device, peers = time.monotonic() + seconds, host_device("cuda"), _peers()
    summary = {"version": VERSION, "gpu": device.name, "searched": searches}
    summary |= backends.BACKENDS["gpu"].versions() | {"torch": peers and peers.torch.__version__}
    out.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as home,
        Store(Path(home, "records.sqlite")) as store,
        LiveRunner(device) as runner,
    ):
        work = json.loads((folder / WORK).read_text())
        check = Check(work, device, runner, store, searches, peers)
        for done, part in enumerate(parts):
            share = PARTS[part] / sum(map(PARTS.get, parts[done:]))
            try:
                now = time.monotonic()
                summary[part] = getattr(check, part)(now + share * (deadline - now))
                print(part, json.dumps(summary[part]), flush=True)
            finally:
                records = list(store.all_records())
                summary["statuses"] = Counter(record.status.value for record in records)
                summary["failures"] = [
                    f"{kernel_label(r.kernel)} {dict(r.candidate.decisions)}: {r.status} {r.detail}"
                    for r in records
                    if r.status is not Status.OK
                ][:20]
                with (out / "records.log.gz").open("wb") as file:
                    results.write(file, records)
                (out / "summary.json").write_text(json.dumps(summary, indent=1) + "\n")
    return summary


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder to write to")
    parser.add_argument("--seconds", type=float, default=430)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--prebuilt", action="store_true", help="as if there were no compiler")
    arguments = parser.parse_args()
    try:
        searches = not arguments.prebuilt and bool(cuda_toolchain.compiler())
    except cuda_toolchain.CompileError:
        searches = False
    if not searches:
        backends.BACKENDS["gpu"] = prebuilt.PrebuiltBackend()
    try:
        summary = run(folder, arguments.out, arguments.seconds, arguments.parts, searches)
    except crosstune.CrosstuneError as error:
        sys.exit(str(error))
    print(dict(summary["statuses"]))
    sys.exit("\n".join(faults(summary)) or 0)
