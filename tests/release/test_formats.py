"""What a released crosstune stored still opens whole.

`fixtures/contents.json` holds what the release that wrote each file read back from it. The scripts
that wrote them are in the history: `write_fixtures.py` at commit 3d023b4, and `write_artifacts.py`
at b4e03f7. Never write a fixture again: add a folder for a new version.
"""

import hashlib
import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import crosstune
from crosstune.cli.main import app
from crosstune.knowledge.base import KnowledgeBase, shipped
from crosstune.learn import weights
from crosstune.records.store import Store
from crosstune.runtime import cpu
from crosstune.space.candidates import Space

FIXTURES = Path(__file__).with_name("fixtures")
X86 = pytest.mark.skipif(bool(cpu.missing_instructions("x86-64-v2")), reason="it is x86 code")


def command(*words):
    return json.loads(
        CliRunner().invoke(app, [*map(str, words), "--json"], catch_exceptions=False).stdout
    )


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def program(kernel, device, candidate):
    return kernel.key, device.key, candidate.sketch, candidate.version, candidate.decisions


def stored():
    """Every field of every record in the store."""
    with Store() as store:
        records = list(store.all_records())
    rows = [
        (
            *program(r.kernel, r.device, r.candidate),
            *(r.features.primitives, dict(r.features.derived), r.status, r.times_s),
            *(r.reference_s, r.detail, dict(r.versions)),
        )
        for r in records
    ]
    return records, [len(rows), digest(rows)]


def learnt(trained, records):
    return {
        "about": digest([trained.devices, sorted(trained.kernels), trained.origin]),
        "exemplars": [len(trained.exemplars), digest([program(*x) for x in trained.exemplars])],
        "scores": trained.model.score([record.features for record in records[::5]]).tolist(),
    }


@pytest.fixture
def contents():
    return json.loads((FIXTURES / "contents.json").read_text())


@pytest.fixture
def old_home(home):
    home.mkdir()
    for name in ("records.sqlite", "knowledge.safetensors"):
        shutil.copy(FIXTURES / name, home)
    return home


@X86
@pytest.mark.parametrize("threads", [None, 1, 3])
def test_an_artifact_runs_at_both_its_shapes(threads):
    model, runs = (
        crosstune.load(FIXTURES / "model.ct", threads=threads),
        np.load(FIXTURES / "runs.npz"),
    )
    assert [shapes["ids"] for shapes in model.shapes] == [(1, 3), (1, 7)]
    for length in (3, 7):
        feed = {name: runs[f"{name}{length}"] for name in ("ids", "image")}
        for name, output in zip("yz", model.run(None, feed), strict=True):
            np.testing.assert_array_equal(output, runs[f"{name}{length}"], strict=True)
    with pytest.raises(crosstune.UsageError, match="'ids' is out of range"):
        model.run(None, feed | {"ids": np.full((1, 7), 20)})


def test_an_artifact_says_what_it_is(contents):
    assert command("info", FIXTURES / "model.ct").items() >= contents["model.ct"].items()


@X86
def test_every_command_takes_an_artifact(tmp_path):
    path = FIXTURES / "model.ct"
    assert len(command("bench", path, "--against", FIXTURES / "model.onnx")["by_shape"]) == 2
    assert len(command("profile", path)["kernels"]) == command("info", path)["kernels"]
    for words in (("report", path, "-o", tmp_path / "r.html"), ("export", path, tmp_path / "cpp")):
        assert CliRunner().invoke(app, list(map(str, words))).exit_code == 0
    assert "matmul" in (tmp_path / "r.html").read_text() and (tmp_path / "cpp/model.hpp").exists()


@X86
@pytest.mark.parametrize("kind", ["targets", "ranged", "int8", "parts", "language"])
def test_each_kind_of_artifact_of_version_2_runs_and_says_what_it_is(kind):
    path = FIXTURES / "artifact-2" / f"{kind}.ct"
    feed, expected = (np.load(path.with_suffix(f".{x}.npz")) for x in ("inputs", "outputs"))
    outputs = crosstune.load(path).run(None, dict(feed))
    for output, wanted in zip(outputs, expected.values(), strict=True):
        # The target that is picked, and ONNX Runtime's part, may round otherwise on this CPU.
        np.testing.assert_allclose(output, wanted, rtol=1e-5, atol=1e-5, strict=True)
    assert (
        command("info", path).items() >= json.loads(path.with_suffix(".json").read_text()).items()
    )


def test_a_store_has_its_records_and_winners(old_home, contents):
    records, found = stored()
    assert found == contents["records.sqlite"]
    with Store() as store:
        groups = dict.fromkeys((record.kernel, record.device) for record in records)
        winners = [(x, store.winner(*x)) for x in groups]
    rows = [(*program(*x, won.candidate), won.best_cost) for x, won in winners if won]
    assert rows and digest(rows) == contents["winners"]
    assert all(record.candidate in Space(record.kernel, record.device) for record in records)


def test_a_stores_records_are_found_for_the_model_that_they_came_from(old_home, tmp_path):
    records, _ = stored()
    options = {"shapes": [{"ids": (1, 3)}, {"ids": (1, 7)}], "device": records[0].device.name}
    result = crosstune.tune(FIXTURES / "model.onnx", tmp_path / "m.ct", trials=0, **options)
    assert result.trials_reused == len(records)


@pytest.mark.parametrize("name", ["records.parquet", "bundle.log.gz"])
def test_a_file_of_records_is_imported(name, contents):
    assert command("data", "import", FIXTURES / name)["skipped"] == 0
    assert stored()[1] == contents[name]


@pytest.mark.parametrize("name", ["knowledge.safetensors", "trained.safetensors"])
def test_weights_give_the_scores_that_they_gave(name, old_home, contents):
    found, expected = learnt(weights.load(FIXTURES / name), stored()[0]), contents[name]
    assert found == expected | {"scores": pytest.approx(expected["scores"], abs=1e-3)}


def test_a_run_starts_from_the_users_knowledge_base(old_home):
    own = weights.load(FIXTURES / "knowledge.safetensors")
    with Store() as store, warnings.catch_warnings(action="ignore"):
        opened = KnowledgeBase(store, 0, False, lambda: False).open(0)
    assert set(own.exemplars) - set(shipped().exemplars)
    assert {x[:2] for x in own.exemplars} <= {x[:2] for x in opened.exemplars}
    assert not list(old_home.glob("*damaged*"))
