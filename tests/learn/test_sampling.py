from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from crosstune.learn import sampling
from crosstune.learn.models.mamba import mamba
from crosstune.records.types import Status
from tests.learn.synthetic import trials

POOL = trials(64, 150) + trials(512, 50)


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(sampling, "_STEPS_PER_ROUND", 5)


def places(records, sampler, share=0.2, seed=0):
    chosen = sampling.from_log(
        records, share, sampler=sampler, proxy_model=mamba(seed), seed=seed, cold_start=True
    )
    numbers = {id(record): at for at, record in enumerate(records)}
    return [numbers[id(record)] for record in chosen]


@pytest.mark.parametrize("sampler", sampling.SAMPLERS)
def test_a_sampler_sees_no_timing_that_it_has_not_paid_for(sampler):
    paid = places(POOL, sampler)
    assert len(set(paid)) == len(paid) == 40

    def scrambled(records, keep):
        return [
            r if keep(at) else replace(r, times_s=(1 / r.cost,), status=list(Status)[at % 2])
            for at, r in enumerate(records)
        ]

    assert places(scrambled(POOL, lambda at: at in paid), sampler) == paid
    # The check can fail: the timings that were paid for do steer the choice.
    steered = places(scrambled(POOL, lambda at: at not in paid), sampler) != paid
    assert steered == (sampler != "random")


def test_each_candidate_is_measured_once_and_kernels_get_their_share():
    asked = []

    def measure(picks):
        asked.extend(picks)
        return [POOL[at] for at in picks]

    pool = [record.features for record in POOL]
    chosen = sampling.choose(
        pool, 40, measure, sampler="rdu", proxy_model=mamba(), seed=0, cold_start=False
    )
    assert len(set(asked)) == len(asked) == 40
    assert Counter(record.kernel.output.shape[0] for record in chosen) == {64: 30, 512: 10}


@pytest.mark.parametrize("share", [0.001, 0.01, 1])
def test_tiny_and_whole_shares_give_their_count(share):
    assert len(set(places(POOL, "rdu", share))) == round(share * len(POOL))


class Fixed:
    """It embeds a dense clump, and ten candidates scattered far from it."""

    def __init__(self, pool):
        points = np.random.default_rng(0).normal(size=(len(pool), 12)).astype(np.float32)
        points[10:] *= 0.01
        self._points = {id(c): point for c, point in zip(pool, points, strict=True)}

    def embed(self, candidates):
        return np.array([self._points[id(c)] for c in candidates])

    def score(self, candidates):
        return np.zeros(len(candidates), np.float32)

    def train(self, *arguments):
        pass


@pytest.mark.parametrize(
    ("sampler", "scattered"),
    [("representativeness", {0}), ("diversity", {8, 9}), ("uncertainty", {9})],
)
def test_each_term_looks_where_it_should(sampler, scattered):
    records = trials(64, 100)
    proxy_model = Fixed([record.features for record in records])
    chosen = sampling.from_log(
        records, 0.09, sampler=sampler, proxy_model=proxy_model, seed=0, cold_start=False
    )
    assert sum(record in records[:10] for record in chosen) in scattered
