import dataclasses
import json

import numpy as np
import pytest
import safetensors
import safetensors.torch
from typer.testing import CliRunner

import crosstune
from crosstune.api import learning
from crosstune.cli.main import app
from crosstune.learn import evaluation, weights
from crosstune.learn.mamba import MambaCostModel
from crosstune.records.store import Store
from crosstune.records.types import Status
from tests.learn.synthetic import DEVICE, trials


def on(name, records):
    device = dataclasses.replace(DEVICE, name=name)
    return [
        dataclasses.replace(r, features=dataclasses.replace(r.features, device=device))
        for r in records
    ]


@pytest.fixture(autouse=True)
def stocked(home, monkeypatch):
    monkeypatch.setattr(learning, "_STEPS", 100)
    monkeypatch.setattr(learning, "_STEPS_PER_REPORT", 50)
    with Store() as store:
        store.add(on("first", trials(64, 200) + trials(512, 200)))
        store.add(on("second", trials(96, 100, seed=1) + trials(512, 100, seed=1)))
        store.add(on("sparse", trials(64, 1)))


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_a_trained_model_ranks_other_records_and_owns_up_to_what_it_has_seen(tmp_path):
    path = tmp_path / "model.safetensors"
    assert (
        "400 records of 2 kernels from first"
        in run("train", "--device", "FIRST", "-o", path).stdout
    )
    outcome = run("evaluate", path, "--device", "second", "--json")
    result = json.loads(outcome.stdout)
    assert result["pairwise"] > 0.75 and result["top1"] > result["random"]["top1"] + 0.2
    assert result["random_start"]["pairwise"] > 0.75
    assert "trained on 1 of these 2 kernels" in outcome.stderr
    assert "random start" in run("evaluate", path, "--device", "second").stdout


def test_a_seed_fixes_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(learning, "_STEPS", 5)
    monkeypatch.setattr(learning, "_STEPS_PER_REPORT", 5)
    first, again, other = (
        learning.train(["first", "second"], str(tmp_path / "m"), seed, print).path.read_bytes()
        for seed in (1, 1, 2)
    )
    assert first == again != other
    assert weights.load(tmp_path / "m").devices == ("first", "second")


@pytest.mark.parametrize(
    ("name", "message"), [("third", "first; second"), ("sparse", "two different")]
)
def test_a_device_without_records_to_rank_is_refused(tmp_path, name, message):
    with pytest.raises(crosstune.UsageError, match=message):
        learning.train([name], str(tmp_path / "m"), 0, print)
    assert not (tmp_path / "m").exists()


@pytest.fixture
def saved(tmp_path):
    model, records = (
        MambaCostModel(3, use_estimate=False, width=16),
        trials(64, 40, misleading=True),
    )
    model.fit(records, 5)
    (tmp_path / "m").write_bytes(
        weights.to_bytes(weights.TrainedModel(model, ("toy",), frozenset()))
    )
    return tmp_path / "m", model, [record.features for record in records]


def test_a_saved_model_scores_as_it_did(saved):
    path, model, candidates = saved
    loaded = learning.open_cost_model(str(path), 0)
    assert np.array_equal(loaded.score(candidates), model.score(candidates))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "Upgrade"),
        ({"feature_version": 0}, "Train it again"),
        ({"settings": {"width": 8}}, "damaged"),
    ],
)
def test_weights_that_do_not_fit_are_refused(saved, change, message):
    path, model, _ = saved
    with safetensors.safe_open(path, "pt") as file:
        description = json.loads(file.metadata()["crosstune.weights"]) | change
    metadata = {"crosstune.weights": json.dumps(description)}
    path.write_bytes(safetensors.torch.save(model.network.state_dict(), metadata))
    with pytest.raises(crosstune.UsageError, match=message):
        weights.load(path)


def test_other_files_are_refused(saved):
    path, model, _ = saved
    for content in (
        b"",
        path.read_bytes()[:-9],
        safetensors.torch.save(model.network.state_dict()),
    ):
        path.write_bytes(content)
        with pytest.raises(crosstune.UsageError, match="not a cost model"):
            weights.load(path)


def test_evaluation_leaves_out_failures_and_is_exact_for_an_oracle():
    records = trials(64, 2)
    failed = dataclasses.replace(records[0], status=Status.CRASH)

    class Oracle:
        def score(self, candidates):
            return np.array([-r.cost for r in records])

    result = evaluation.evaluate(Oracle(), evaluation.rankable([failed, *records]))
    fast, slow = sorted(record.cost for record in records)
    assert (result.top1, result.top5, result.pairwise, result.random.top5) == (1, 1, 1, 1)
    assert result.random.top1 == pytest.approx((1 + fast / slow) / 2, abs=0.1 * (1 - fast / slow))
