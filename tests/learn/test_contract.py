"""What the search may assume of any cost model."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from crosstune.learn.baseline import RandomCostModel
from crosstune.learn.losses import lambda_rank
from crosstune.learn.mamba import MambaCostModel
from crosstune.records.types import Status
from tests.learn.synthetic import trials

MODELS = {
    "random": RandomCostModel,
    "mamba": MambaCostModel,
    "mamba-lambdarank": lambda seed: MambaCostModel(seed, loss=lambda_rank, use_estimate=False),
}
RECORDS = trials(64, 30) + trials(512, 5)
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
    first, again, other = (trained_scores(make(seed)) for seed in (1, 1, 2))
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
