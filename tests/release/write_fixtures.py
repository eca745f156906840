"""Has an installed release write one small file of each format, through its commands alone.

    python tests/release/write_fixtures.py FOLDER

`fixtures/` came from commit 6f34b19. Never write those again: add a folder for a new version.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

import crosstune

GRAPH = """(int64[1,N] ids, float[1,8,6,6] image) => (float[1,N,16] y, float[1,8,6,6] z) {
    rows = Gather(table, ids)  scores = MatMul(rows, dense)  y = Softmax(scores)
    sums = Conv<pads=[1,1,1,1]>(image, filters)  z = Relu(sums)
}"""
WEIGHTS = {"table": (20, 24), "dense": (24, 16), "filters": (8, 8, 3, 3)}
TARGET = "--target", "x86-64-v2", "--threads", "2"


def command(*words):
    words = [sys.executable, "-m", "crosstune", *map(str, words), "--json"]
    return json.loads(subprocess.check_output(words))


def write(folder, work):
    rng = np.random.default_rng(0)
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> model {GRAPH}')
    for name, shape in WEIGHTS.items():
        weight = rng.uniform(-1, 1, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.save(model, source := folder / "model.onnx")

    os.environ["CROSSTUNE_HOME"] = str(work)
    shapes = "--shape", "ids=1x3,1x7"
    tuned = command("tune", source, "-o", folder / "model.ct", *shapes, *TARGET, "--trials", 60)
    command("train", "--device", tuned["cpu"], "-o", folder / "trained.safetensors")
    export = sys.executable, "-m", "crosstune", "data", "export", folder / "records.parquet"
    subprocess.check_call(export)
    command("bundle", source, "-o", work / "b.pyz", "--shape", "ids=1x5", *TARGET, "--trials", 8)
    subprocess.check_call([sys.executable, work / "b.pyz", folder / "bundle.log.gz"])
    for name in ("records.sqlite", "knowledge.safetensors"):
        shutil.copy(work / name, folder)

    arrays = {}
    for length in (3, 7):
        image = rng.standard_normal((1, 8, 6, 6), np.float32)
        feed = {"ids": rng.integers(0, 20, (1, length)), "image": image}
        outputs = dict(zip("yz", crosstune.load(folder / "model.ct").run(None, feed), strict=True))
        arrays |= {f"{name}{length}": array for name, array in (feed | outputs).items()}
    np.savez(folder / "runs.npz", **arrays)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        write(Path(sys.argv[1]), Path(work))
