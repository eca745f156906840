import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from crosstune.learn import training, weights
from crosstune.learn.metrics import pairwise_accuracy, top_k
from crosstune.learn.models.mamba import mamba, selective_scan
from crosstune.records.types import Status
from tests.learn.synthetic import trials


def judge(model, records):
    return model.score([r.features for r in records]), [r.cost for r in records]


def with_derived(record, **derived):
    return replace(record, features=replace(record.features, derived=derived))


def test_the_scan_is_the_recurrence():
    times, batch, width, states = 6, 2, 3, 4
    rng = np.random.default_rng(0)
    u, delta = rng.normal(size=(times, batch, width)), rng.random((times, batch, width))
    a, (b, c) = -rng.random((states, width)), rng.normal(size=(2, times, batch, states))
    expected = np.zeros_like(u)
    for i, e, n in np.ndindex(batch, width, states):
        h = 0.0
        for t in range(times):
            h = math.exp(delta[t, i, e] * a[n, e]) * h + delta[t, i, e] * b[t, i, n] * u[t, i, e]
            expected[t, i, e] += c[t, i, n] * h
    found = selective_scan(*map(torch.from_numpy, (u, delta, a, b, c)))
    np.testing.assert_allclose(found, expected, atol=1e-12)


def test_the_scans_gradient_is_right():
    generator = torch.Generator().manual_seed(0)
    shapes = (5, 2, 3), (5, 2, 3), (4, 3), (5, 2, 4), (5, 2, 4)
    inputs = [torch.rand(s, dtype=torch.double, generator=generator) for s in shapes]
    assert torch.autograd.gradcheck(selective_scan, [x.requires_grad_() for x in inputs])


def test_it_ranks_unseen_candidates_of_two_kernels_from_primitives_alone():
    small, large = trials(64, 300), trials(512, 300, seed=1)
    model = mamba()
    for seen in range(40, 201, 20):
        model.fit(small[:seen] + large[:seen], 30)
    for held_out in (small[200:], large[200:]):
        assert pairwise_accuracy(*judge(model, held_out)) > 0.85
        assert top_k(*judge(model, held_out), 5) > 0.95


def test_it_starts_from_the_estimate_and_corrects_a_misleading_one():
    records = trials(64, 250, misleading=True)
    model = mamba()
    prior = [-math.log(record.features.derived["estimate_us"]) for record in records]
    assert judge(model, records)[0] == pytest.approx(prior, abs=1e-6)
    assert pairwise_accuracy(*judge(model, records[150:])) < 0.05
    model.fit(records[:150], 60)
    assert pairwise_accuracy(*judge(model, records[150:])) > 0.85


def test_the_estimate_can_be_turned_off():
    scores, _ = judge(mamba(use_estimate=False), trials(64, 10, misleading=True))
    assert not scores.any()


def test_it_learns_to_rank_failures_last_from_a_feature_that_arrives_late():
    model = mamba()
    records = [with_derived(record, fill=0.5) for record in trials(64, 120)]
    model.fit(records, 3)
    valid = [with_derived(record, fill=0.5, stack=0.2) for record in records[:60]]
    failed = [replace(with_derived(r, fill=0.5, stack=0.9), status=Status.CRASH) for r in valid]
    np.testing.assert_array_equal(judge(model, valid)[0], judge(model, records[:60])[0])
    model.fit(valid[:30] + failed[:30], 30)
    assert judge(model, failed[30:])[0].max() < judge(model, valid[30:])[0].min()


def test_the_file_fits_in_a_megabyte_with_the_features_of_cpus_and_gpus():
    records = [with_derived(r, **{f"feature_{n}": n for n in range(70)}) for r in trials(64, 9)]
    trained = weights.TrainedModel(training.train(mamba(), records, 1), (), frozenset())
    assert len(weights.to_bytes(trained)) < 1e6


def test_training_loads_no_compiler_and_ignores_the_hash_seed():
    script = """
import sys
from crosstune.learn.models.mamba import mamba
from tests.learn.synthetic import trials
model, records = mamba(), trials(64, 20, misleading=True)
model.fit(records, 2)
assert not {"torch._dynamo", "tvm"} & set(sys.modules)
print(model.score([records[0].features]).item())
"""
    root = Path(__file__).parents[3]
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=root)
    model, records = mamba(), trials(64, 20, misleading=True)
    model.fit(records, 2)
    assert float(printed) == pytest.approx(model.score([records[0].features]).item(), abs=1e-6)
