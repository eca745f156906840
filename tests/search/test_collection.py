from dataclasses import replace

import numpy as np
import pytest

from crosstune.learn.models.mamba import mamba
from crosstune.records.store import Store
from crosstune.search import collection
from crosstune.search.tuner import Tuner
from tests.learn.synthetic import trials
from tests.search.machine import DEVICE, MadeUpRunner, matmul

KERNELS = {matmul(32 * n, 128 * n, 192): n**3 for n in range(1, 7)}


def collect(store, count, kernels=KERNELS):
    tuner = Tuner(kernels, DEVICE, MadeUpRunner(), store, most_trials=count)
    collection.collect_records(tuner, mamba(), 0, lambda: False)
    return tuner


def test_kernels_get_equal_shares_and_a_second_run_goes_on():
    with Store() as store:
        collect(store, 48)
        tuner = collect(store, 96)
        assert (tuner.trials_reused, store.count()) == (48, 144)
    assert all(20 <= len(task.valid) <= 30 for task in tuner.tasks.values())


def test_it_measures_the_good_and_the_bad_and_some_twice():
    with Store() as store:
        tuner = collect(store, 130, dict(list(KERNELS.items())[-1:]))
    costs = np.array([record.cost for record in tuner.records[-48:]])
    assert np.mean(costs < 1.5 * costs.min()) > 0.25 and np.mean(costs > 2 * costs.min()) > 0.25
    assert [len(pairs) for pairs in collection.timed_twice(tuner.records)] == [12]


def test_it_ends_when_nothing_is_left():
    with Store() as store:
        assert 0 < collect(store, None, {matmul(1, 1, 1): 1}).trials < 100


def test_noise_is_the_median_gap_between_two_timings():
    records = trials(64, 5)
    assert collection.noise(records) is None
    factors = (1.01, 1 / 1.1, 2)
    again = [replace(r, times_s=(r.cost * f,)) for r, f in zip(records, factors, strict=False)]
    assert collection.noise(records + again) == pytest.approx(0.1)
