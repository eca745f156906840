"""Writes one small artifact of each kind, with a run of it.

    python -m tests.release.write_artifacts FOLDER

`fixtures/artifact-2` came from this. Never write those again: add a folder for a new version.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import crosstune
from crosstune.tuning import cut_races
from tests.language_models import write_genai, write_tokenizer
from tests.release.test_formats import command
from tests.release.write_fixtures import GRAPH, WEIGHTS
from tests.tuning import quantizing
from tests.tuning import test_handover as handover


def _kinds(work):
    """Each one's name, model, options for `tune` and feed."""
    rng = np.random.default_rng(0)
    path = handover.saved(work, GRAPH, **WEIGHTS)
    feed = {"ids": rng.integers(0, 20, (1, 5)), "image": rng.standard_normal((1, 8, 6, 6), "f")}
    yield "targets", path, {"shapes": {"ids": (1, 5)}, "target": "x86-64-v2,x86-64-v3"}, feed
    yield "ranged", path, {"shapes": {"ids": (1, range(1, 10))}}, feed
    quantizing.quantized(work, "convnet", "QDQ", "us", True)
    yield "int8", work / "int8.onnx", {}, quantizing.feeds("convnet")[0]
    small = {k: (16, 16) if isinstance(v, tuple) else v for k, v in handover.WEIGHTS.items()}
    path = handover.saved(work, handover.PICKING.replace("600", "60").replace("256", "16"), **small)
    yield "parts", path, {}, {"x": rng.standard_normal((60, 16), "f")}
    write_tokenizer(work)
    feed = {"input_ids": np.arange(9)[None], "attention_mask": np.ones((1, 9), int)}
    feed |= dict.fromkeys(("past.key", "past.value"), np.empty((1, 2, 0, 16), "f"))
    yield "language", write_genai(work), {}, feed


def write(folder, work):
    os.environ["CROSSTUNE_HOME"] = str(work)
    # Parts so small would lose their races, and none would be native.
    handover.races_end(pytest.MonkeyPatch(), cut_races, **{"with": 1, "without": 2})
    for name, model, options, feed in _kinds(work):
        out, options = folder / f"{name}.ct", {"target": "x86-64-v2"} | options
        crosstune.tune(model, out, trials=0, threads=2, **options)
        np.savez(out.with_suffix(".inputs.npz"), **feed)
        np.savez(out.with_suffix(".outputs.npz"), *crosstune.load(out).run(None, feed))
        out.with_suffix(".json").write_text(json.dumps(command("info", out), indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        write(Path(sys.argv[1]), Path(work))
