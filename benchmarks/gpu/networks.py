"""Whole networks in float16, tuned by the real command, beside PyTorch at its best."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import crosstune
from crosstune.check.inputs import sample_inputs
from crosstune.frontend.source import open_model
from crosstune.measure.compare import compare

NETWORKS = "resnet50", "bert-base"
_ROUNDS = 9


def tuned(model: str, out: Path, *options: str) -> dict:
    """It learns nothing, so that no network helps the next."""
    command = [sys.executable, "-m", "crosstune", "tune", model, "-o", str(out), "--json"]
    command += ["--target", "cuda", "--no-learn", *options]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    return json.loads(done.stdout)


def rows(folder: Path, seconds: float) -> Iterator[tuple[str, dict]]:
    """The seconds are the budgets together. First choices and PyTorch's compiler take more."""
    from benchmarks.gpu import peers

    for name in NETWORKS:
        model, budget = f"zoo:{name}", f"--budget={seconds / len(NETWORKS)}"
        inputs = peers.on_device(feed := sample_inputs(open_model(model), 0))
        with tempfile.TemporaryDirectory() as scratch:
            paths = {side: Path(scratch, f"{side}.ct") for side in ("first", "ours")}
            tuned(model, paths["first"], "--precision=float16", "--trials=0")
            np.savez(saved := Path(scratch, "feed.npz"), **feed)  # The peers' error is on it too.
            result = tuned(model, paths["ours"], "--precision=float16", budget, f"--inputs={saved}")
            models = {side: crosstune.load(path) for side, path in paths.items()}
        calls = {side: peers.to_the_end(x.run, None, inputs) for side, x in models.items()}
        theirs, errors = peers.network_calls(name, inputs)
        comparison = compare(calls | theirs, _ROUNDS)
        peer = min(theirs, key=comparison.latency_s)
        yield (
            name,
            {key: result[key] for key in ("trials", "elapsed_s", "error")}
            | {
                "narrow_layers": sum(x["precision"] == "float16" for x in result["layers"]),
                "layers": len(result["layers"]),
                "latency_s": comparison.latency_s("ours"),
                "speedup": comparison.speedup("ours", peer),
                "search_gain": comparison.speedup("ours", "first"),
                "peer": f"PyTorch {peers.torch.__version__}, {peer}",
                "peer_error": errors[peer],
                "peers_s": {side: comparison.latency_s(side) for side in theirs},
            },
        )
