"""Has a release write the kinds of file that `write_artifacts` leaves out, and what it reads back.

    PYTHONPATH=RELEASE/src python -m tests.release.write_version_2 FOLDER

`fixtures/8f2498e` came from this, with that commit as the release. Never write those again: add a
folder for a new version. A file that is already in FOLDER is left as it is.
"""

import json
import os
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest

import crosstune
from benchmarks.conformance.judging import hurried
from crosstune.learn import weights
from crosstune.partition import pieces
from crosstune.tuning import cut_races, outrun
from crosstune.tuning.run import TuningRun
from tests import language_models
from tests.compiling import parse
from tests.release import write_fixtures
from tests.release.test_formats import command, learnt, stored
from tests.release.test_version_2 import described, generated
from tests.tuning import test_handover as handover

RNG = np.random.default_rng(0)
LAYERS = """(float[N,8,6,6] image) => (float[N,16] y) {
    sums = Conv<pads=[1,1,1,1]>(image, filters)  maps = Relu(sums)  rows = Flatten(maps)
    y = MatMul(rows, dense) }"""
LAYER_WEIGHTS = {"filters": (16, 8, 3, 3), "dense": (576, 16)}
PICKING = handover.PICKING.replace("256", "16")
PICKING_WEIGHTS = {k: (16, 16) if isinstance(v, tuple) else v for k, v in handover.WEIGHTS.items()}


def _saved(work, text, **arrays):
    return handover.saved(Path(tempfile.mkdtemp(dir=work)), text, **arrays)


def _images(*batches):
    return [{"image": RNG.standard_normal((n, 8, 6, 6), "f")} for n in batches]


def _rows(count, kept):
    x = RNG.standard_normal((count, 16), "f")
    x[:, 0] = np.where(np.arange(count) < kept, 1, -1)
    return {"x": x}


def _native_kinds(work):
    """Each one's name, model, options for `tune` and feeds."""
    text = write_fixtures.GRAPH.replace("image)", "image, float[1] gain)", 1)
    text = text.replace("z = Relu(sums)", "maps = Relu(sums)  z = Mul(maps, gain)")
    model = parse(text, **write_fixtures.WEIGHTS, gain=np.float32([2]))
    model.producer_name, model.doc_string = "a producer", "Two layers."
    onnx.helper.set_model_props(model, {"labels": "chat, chien, éléphant"})
    onnx.save(model, path := work / "plain.onnx")
    feeds = [{"ids": RNG.integers(0, 20, (1, n))} | _images(1)[0] for n in (3, 7)]
    feeds[1]["gain"] = np.float32([-3])
    shapes = [{"ids": (1, 3)}, {"ids": (1, 7)}]
    yield "plain", path, {"shapes": shapes, "trials": 60, "learn": False}, feeds
    yield "for-arm", path, {"shapes": shapes[0], "target": "aarch64"}, []
    yield "for-a-gpu", path, {"shapes": shapes[0], "target": "cuda:sm_90", "threads": None}, []

    path, fixed = _saved(work, LAYERS, **LAYER_WEIGHTS), {"shapes": {"image": (2, 8, 6, 6)}}
    ranged = {"shapes": {"image": (range(1, 6), 8, 6, 6)}}
    int8, real = {"precision": "int8"}, {"calibrate": _images(*[2] * 8)}
    yield "int8-generated", path, fixed | int8, _images(2)
    yield "int8-real", path, fixed | int8 | real, _images(2)
    yield "int8-ranged", path, ranged | int8 | real, _images(1, 2, 5)
    yield "bfloat16", path, fixed | {"precision": "bfloat16", "target": "x86-64-v4+bf16"}, []

    run = TuningRun.run
    with mock.patch.object(
        TuningRun, "run", lambda *x: replace(run(*x), speedup=0.5, latency_s=0.02)
    ):
        path = _saved(work, "(float[2,3] x) => (float[2,4] y) { y = MatMul(x, w) }", w=(3, 4))
        yield "slower-than-onnxruntime", path, {}, [{"x": handover.X}]


def _handed_over_kinds(work):
    text = """(double[n,3] x, double[1] bar, string[2] words) => (int64[2,m] y, string[2] z) {
        above = Greater(x, bar)  y = NonZero(above)  z = StringConcat(words, words) }"""
    feed = {"x": handover.X.astype(float), "words": np.array(["é", "x"])}
    feeds = [feed, feed | {"x": np.tile(feed["x"], (2, 1)), "bar": np.array([-1.5])}]
    options = {"shapes": {"x": (range(1, 5), 3)}}
    yield "handed-over", _saved(work, text, opset=20, bar=np.array([0.5])), options, feeds

    path = _saved(work, PICKING.replace("600", "60"), **PICKING_WEIGHTS)
    # With no rows kept, the second native part runs its graph instead.
    yield "parts-native", path, {}, [_rows(60, 30), _rows(60, 0)]
    text = PICKING.replace("600", "N").replace("float[n,16] y", "float[N,16] c")
    path = _saved(work, text[: text.index("rows =")] + "}", **PICKING_WEIGHTS)
    ranged, feeds = {"shapes": {"x": (range(1, 65), 16)}}, [_rows(n, 20) for n in (1, 33, 64)]
    yield "parts-ranged", path, ranged, feeds
    yield "parts-int8", path, {"shapes": {"x": (33, 16)}, "precision": "int8"}, feeds[1:2]


def _decoder_feeds(path):
    """A prompt, and then a batch of two that each have a past."""
    inputs = [x.name for x in onnx.load(path, load_external_data=False).graph.input]
    for batch, new, past in ((1, 4, 0), (2, 1, 3)):
        feed = {
            "input_ids": RNG.integers(0, 256, (batch, new)),
            "attention_mask": np.ones((batch, past + new), int),
            "position_ids": np.tile(np.arange(past, past + new), (batch, 1)),
        }
        yield {x: feed.get(x, RNG.standard_normal((batch, 2, past, 16), "f")) for x in inputs}


def _language_kinds(work):
    from crosstune.frontend.decoder.finding import find_language_model

    folders = (Path(tempfile.mkdtemp(dir=work)) for _ in range(3))
    path = language_models.write_genai(next(folders), bits=32)
    yield "language-without-tokenizer", path, {"context": 64}, list(_decoder_feeds(path))

    language_models.write_tokenizer(folder := next(folders))
    (folder / "tokenizer_config.json").unlink()
    path = language_models.write_genai(folder, bits=32)
    options = {"context": 64, "precision": "int8", "max_error": 0.1}
    yield "language-int8-without-template", path, options, list(_decoder_feeds(path))

    language_models.FAMILIES["Llama"]["num_hidden_layers"] = 1
    language_models.write_family(folder := next(folders), "Llama")
    options = {"context": 64, "precision": "int4", "max_error": 0.9, "target": "x86-64-v3"}
    feeds = list(_decoder_feeds(find_language_model(folder).path))
    feeds[1]["attention_mask"][0, 0] = 0
    yield "language-int4-chat", folder, options, feeds


def _write_artifact(out, model, options, feeds):
    crosstune.tune(model, out, **{"target": "x86-64-v2", "threads": 2, "trials": 0} | options)
    found, arrays = {"info": command("info", out)}, {}
    if feeds:
        loaded = crosstune.load(out)
        for number, feed in enumerate(feeds):
            arrays |= {f"{number}/inputs/{name}": x for name, x in feed.items()}
            for place, output in enumerate(loaded.run(None, feed)):
                is_text = output.dtype == object
                arrays[f"{number}/outputs/{place}"] = output.astype(str) if is_text else output
        np.savez_compressed(out.with_suffix(".npz"), **arrays)
        found["session"] = described(out)
    if out.stem.startswith("language") and "tokenizer" not in out.stem:
        found["generate"] = generated(out)
    out.with_suffix(".json").write_text(json.dumps(found) + "\n")


def _write_knowledge(folder, work):
    """A store whose records have features of version 2, and the weights that learnt from them."""
    os.environ["CROSSTUNE_HOME"] = str(home := work / "home")
    path = _saved(work, write_fixtures.GRAPH, **write_fixtures.WEIGHTS)
    options = "--shape", "ids=1x3,1x7", *write_fixtures.TARGET, "--trials", 60
    tuned = write_fixtures.command("tune", path, "-o", work / "model.ct", *options)
    trained = folder / "trained.safetensors"
    write_fixtures.command("train", "--device", tuned["cpu"], "-o", trained)
    for name in ("records.sqlite", "knowledge.safetensors"):
        shutil.copy(home / name, folder)
    records, digest = stored()
    found = {x.name: learnt(weights.load(x), records) for x in folder.glob("*.safetensors")}
    found |= {"records.sqlite": digest, "speeds": records[0].device.speeds._asdict()}
    (folder / "contents.json").write_text(json.dumps(found) + "\n")


def write(folder, work):
    os.environ["CROSSTUNE_HOME"] = str(work)
    if not (folder / "contents.json").exists():
        _write_knowledge(folder, work)
    # Models so small would never get parts, or a second runtime, on their merits.
    patch = pytest.MonkeyPatch()
    patch.setattr(pieces, "_LEAST_SHARE", 0)
    patch.setattr(pieces, "_LEAST_S", 0)
    handover.races_end(patch, cut_races, **{"with": 1, "without": 2})
    handover.races_end(patch, outrun, ours=0.02, theirs=0.01)
    for kinds in (_native_kinds, _handed_over_kinds, _language_kinds):
        for name, model, options, feeds in kinds(work):
            if not (folder / f"{name}.json").exists():
                with hurried():
                    _write_artifact(folder / f"{name}.ct", model, options, feeds)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        write(Path(sys.argv[1]), Path(work))
