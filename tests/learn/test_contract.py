"""What the search may assume of any cost model, and the commands of any that can be trained."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.study.enriched import enriched_tlp
from crosstune.learn import weights
from crosstune.learn.metrics import pairwise_accuracy
from crosstune.learn.models import catalogue
from crosstune.learn.models.random_model import RandomCostModel
from crosstune.records.types import Primitive, Status
from tests.learn.synthetic import lowering, on, trials

LEARNERS = {
    **{
        name: lambda seed, n=name: catalogue.create(n, seed, lowering)
        for name in catalogue.LEARNERS
    },
    "tlp-enriched": enriched_tlp,
}
MODELS = {**LEARNERS, "random": RandomCostModel}
RECORDS = trials(64, 30) + on("other", trials(512, 5))
CANDIDATES = [record.features for record in RECORDS]


@pytest.fixture(params=MODELS)
def make(request):
    return MODELS[request.param]


def trained_scores(model, records=RECORDS):
    model.fit(records, 3)
    return model.score(CANDIDATES)


def test_there_is_one_finite_score_per_candidate(make):
    model = make(0)
    for scores in (model.score(CANDIDATES), trained_scores(model)):
        assert (scores.shape, scores.dtype) == ((len(CANDIDATES),), np.float32)
        assert np.isfinite(scores).all()
    assert model.score([]).shape == (0,)


def test_a_seed_fixes_the_result(make):
    first, again, other = (
        np.hstack([model.score(CANDIDATES), trained_scores(model)])
        for model in map(make, (1, 1, 2))
    )
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_records_with_nothing_to_rank_change_nothing(make):
    failed = [replace(record, status=Status.CRASH, times_s=()) for record in RECORDS]
    for records in ([], RECORDS[:1], failed):
        assert np.array_equal(trained_scores(make(0), records), make(0).score(CANDIDATES))


def test_extreme_features_leave_scores_finite(make):
    values = [0, 1e-30, 1e300, np.inf, np.nan]
    records = [
        replace(r, features=replace(r.features, primitives=(), derived={"estimate_us": v, "x": v}))
        for r, v in zip(RECORDS, values, strict=False)
    ]
    model = make(0)
    assert np.isfinite(trained_scores(model, records)).all()
    assert np.isfinite(model.score([record.features for record in records])).all()


def test_global_state_is_left_alone(make):
    threads = torch.get_num_threads()
    torch_state, numpy_state = torch.get_rng_state(), np.random.get_state()
    torch.set_num_threads(3)
    try:
        trained_scores(make(0))
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(torch.get_rng_state(), torch_state)
    np.testing.assert_equal(np.random.get_state(), numpy_state)


@pytest.mark.parametrize("name", LEARNERS)
def test_training_ranks_unseen_candidates_and_reports_its_progress(name):
    records, model, shown = trials(64, 300), LEARNERS[name](0), []
    model.train(records[:200], 60, shown.append)
    scores = model.score([record.features for record in records[200:]])
    assert pairwise_accuracy(scores, [record.cost for record in records[200:]]) > 0.7
    assert shown == sorted(shown) and 0.9 < shown[-1] <= 1


@pytest.mark.parametrize("name", LEARNERS)
def test_a_score_and_an_embedding_depend_on_neither_padding_nor_company(name):
    model = LEARNERS[name](0)
    model.train(RECORDS, 5)
    long = replace(CANDIDATES[0], primitives=(Primitive("fuse", (9,)),) * 60)
    for function in (model.score, model.embed):
        together = function([long, *CANDIDATES])[1::8]
        alone = [function([candidate])[0] for candidate in CANDIDATES[::8]]
        assert np.ptp(together, axis=0).any()
        np.testing.assert_allclose(together, alone, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", catalogue.LEARNERS)
def test_a_saved_model_scores_as_it_did(name, tmp_path):
    model = LEARNERS[name](0)
    model.train(RECORDS, 5)
    (tmp_path / "m").write_bytes(weights.to_bytes(weights.TrainedModel(model, (), frozenset())))
    loaded = weights.load(tmp_path / "m", 1, lowering).model
    assert loaded.name == name
    assert np.array_equal(loaded.score(CANDIDATES), model.score(CANDIDATES))
