"""Tunes each case from an empty store, and times it beside its peers with each side's error.

Cases that the results already hold for this CPU are skipped unless they are named. A CPU without
VNNI has results of its own, with files whose weights have a `reduced` range.
"""

import shutil
from functools import partial
from importlib.metadata import version

import numpy as np

import crosstune
from benchmarks import latency, results
from benchmarks.precision import models
from benchmarks.precision.inputs import real_inputs
from crosstune.check import reference
from crosstune.check.accuracy import relative_error
from crosstune.commands.info import info
from crosstune.measure.compare import compare
from crosstune.measure.host import host_device

NETWORKS = (
    "resnet18",
    "resnet50",
    "mobilenetv2",
    "minilm",
    "bert-base",
    "efficientnet",
    "odd-resnet",
)
HAS_VNNI = "vnni" in host_device().extensions
RESULTS = "precision.json" if HAS_VNNI else "precision-avx2.json"
CASES = [
    *(f"file:{name}" for name in NETWORKS),
    *(f"bfloat16:{name}" for name in NETWORKS if HAS_VNNI),
    *(f"reduced:{name}" for name in NETWORKS if not HAS_VNNI and name != "minilm"),
    *(f"int8:{name}" for name in ("minilm", models.PRETRAINED)),
]
THREADS, ROUNDS = 2, 15
_TEST_FEEDS = {"file": 16, "reduced": 16, "bfloat16": 16, "int8": 200}


def _embeddings(outputs: list, feeds: list[dict]) -> list:
    """As sentence-transformers makes them: the mean over the tokens, at unit length."""
    means = [x[feed["attention_mask"] > 0].mean(0) for x, feed in zip(outputs, feeds, strict=True)]
    return [mean / np.linalg.norm(mean) for mean in means]


def _quality(run, exact: list, feeds: list[dict]) -> dict:
    """Of the first output, against the float32 model's."""
    outputs = [np.array(run(feed)[0]) for feed in feeds]
    found = {"error": relative_error(outputs, exact)}
    if "attention_mask" in feeds[0]:
        sides = (_embeddings(side, feeds) for side in (outputs, exact))
        return found | {"embedding_error": relative_error(*sides)}
    agrees = [a.argmax() == b.argmax() for a, b in zip(outputs, exact, strict=True)]
    return found | {"agreement": float(np.mean(agrees))}


def measure(label: str, budget: str) -> dict:
    (kind, name), options = label.split(":"), ()
    case, source = models.float_model(name, results.WORK)
    is_file = kind in ("file", "reduced")
    theirs = source
    if kind != "bfloat16":
        theirs = models.int8_file(name, results.WORK, kind != "file" and not HAS_VNNI)
    artifact, samples = results.WORK / f"{name}-{kind}.ct", results.WORK / "samples"
    if not is_file:
        shutil.rmtree(samples, ignore_errors=True)
        samples.mkdir()
        for number, feed in enumerate(real_inputs(source, models.CALIBRATION_FEEDS, test=False)):
            np.savez(samples / f"{number:03}.npz", **feed)
        options = "--precision", kind, "--calibrate", str(samples)
    tuned = theirs if is_file else source
    row = latency.tune(case, str(tuned.path), artifact, budget, *options)

    feeds = real_inputs(source, _TEST_FEEDS[kind], test=True)
    exact = [x[0] for x in map(reference.open_session(source.path, THREADS, True), feeds)]
    runs = {
        "crosstune": partial(crosstune.load(artifact).run, None),
        "onnxruntime": reference.open_session(theirs.path, THREADS, True),
        "openvino": latency.openvino_run(theirs, THREADS, precision=None),
    }
    if kind == "bfloat16":
        del runs["onnxruntime"]  # It has no such mode on x86-64.
    comparison = compare({side: partial(run, feeds[0]) for side, run in runs.items()}, ROUNDS)
    layers = [layer.precision for layer in info(artifact).layers]
    return row | {
        "latency_s": {side: comparison.latency_s(side) for side in runs},
        "speedup": {side: comparison.speedup("crosstune", side) for side in list(runs)[1:]},
        "quality": {side: _quality(run, exact, feeds) for side, run in runs.items()},
        "layers": {precision: layers.count(precision) for precision in sorted(set(layers))},
        "size": artifact.stat().st_size / theirs.path.stat().st_size,
        "versions": {peer: version(peer) for peer in latency.PEERS},
    }


def main() -> None:
    results.measure_as_asked(__doc__, RESULTS, CASES, measure, "1m")


if __name__ == "__main__":
    main()
