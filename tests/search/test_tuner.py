import random
import time

import pytest

from crosstune.errors import CrosstuneError
from crosstune.graph.network import KernelCall, Network
from crosstune.graph.views import View
from crosstune.learn.models.mamba import mamba
from crosstune.records.store import Store
from crosstune.records.types import Record, Status
from crosstune.search.tournament import tournament
from crosstune.search.tuner import Tuner
from tests.search.machine import DEVICE, LARGE, SMALL, MadeUpRunner, matmul


def search(store, trials, model=None, seed=0, kernels=None, runner=None, least_gain=0):
    tuner = Tuner(
        kernels or {LARGE: 1},
        DEVICE,
        runner or MadeUpRunner(),
        store,
        most_trials=trials,
        seed=seed,
    )
    if model:
        tuner.start(lambda: False)
    tuner.search(model, time.monotonic() + 600, lambda: False, least_gain)
    return tuner


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "records.sqlite") as store:
        yield store


def test_the_learned_model_beats_random_search_and_the_estimate(tmp_path):
    """Over seeds, since random search is sometimes lucky."""
    guided_cost = unguided_cost = 0
    for seed in range(3):
        with Store(tmp_path / f"a{seed}") as a, Store(tmp_path / f"b{seed}") as b:
            guided = search(a, 120, mamba(seed), seed).tasks[LARGE]
            unguided_cost += search(b, 120, None, seed).tasks[LARGE].best_cost
        assert guided.best_cost < 0.8 * guided.valid[guided.first_choices()[0]].cost
        guided_cost += guided.best_cost
    assert guided_cost < 0.95 * unguided_cost


def test_it_ends_when_little_is_left_to_gain(store):
    tuner = search(store, 600, mamba(), least_gain=0.01)
    task = tuner.tasks[LARGE]
    assert tuner.trials < 600 and task.best_cost < 0.8 * task.valid[task.first_choices()[0]].cost
    assert search(store, 100, mamba()).tasks[LARGE].best_cost > 0.97 * task.best_cost


def test_the_first_leader_is_the_anchor_until_one_is_far_faster(store):
    task = search(store, 1).tasks[LARGE]
    first = task.anchor()
    rng, anchors = random.Random(1), []
    for share in (0.9, 0.85, 0.7, 0.65):
        features = task.space.features(task.space.sample(rng))
        task.add(Record(features, Status.OK, (share * first.cost,), 1))
        anchors.append(task.anchor().cost / first.cost)
    assert anchors == pytest.approx([1, 1, 0.7, 0.7])


def test_trials_go_where_the_time_is(store):
    tasks = search(store, 150, kernels={LARGE: 4, SMALL: 1}).tasks
    assert tasks[LARGE].trials > 5 * tasks[SMALL].trials


def test_a_second_run_continues_without_repeating_anything(store):
    runner = MadeUpRunner()
    first = search(store, 31, mamba(), runner=runner)
    second = search(store, 20, mamba(), runner=runner)
    assert (first.trials, second.trials, second.trials_reused) == (31, 20, 31)
    assert len(set(runner.timed)) == store.count() == 51
    assert second.tasks[LARGE].best_cost <= first.tasks[LARGE].best_cost


def test_a_wrong_candidate_never_leads(store):
    runner = MadeUpRunner(wrong=lambda d: d["vectors"] < 4)
    task = search(store, 60, mamba(), runner=runner).tasks[LARGE]
    assert task.failed and dict(task.leader().decisions)["vectors"] >= 4


def test_a_kernel_that_always_fails_its_check_does_not_use_up_the_budget(store):
    tuner = search(store, 500, mamba(), runner=MadeUpRunner(bool))
    assert tuner.trials < 50
    assert tuner.tasks[LARGE].is_new(tuner.tasks[LARGE].leader())


def test_a_small_space_is_used_up_and_the_search_ends(store):
    tiny = matmul(1, 1, 1)
    tuner = search(store, None, mamba(), kernels={tiny: 1}, runner=MadeUpRunner(bool))
    assert tuner.tasks[tiny].exhausted and 0 < tuner.trials < 50
    with pytest.raises(CrosstuneError, match="Every program"):
        tuner.tasks[tiny].leader()


def test_the_tournaments_winner_is_kept_until_something_clearly_faster_is_found(store):
    tuner = search(store, 200)
    task = tuner.tasks[LARGE]
    best, runner_up = task.ranked()[:2]

    class NetworkTimer:
        def time_networks(self, lineups, arena_bytes, seconds):
            return [
                [1.0 if p.candidate == runner_up else 2.0 for p in lineup] for lineup in lineups
            ]

    views = [View.whole("arena", x.shape, x.dtype) for x in (*LARGE.inputs, LARGE.output)]
    network = Network((KernelCall(LARGE, tuple(views[:2]), views[2]),), ())
    tuner.set_winners(tournament(network, tuner.tasks, NetworkTimer(), 10, lambda: False))
    assert search(store, 0).tasks[LARGE].leader() == runner_up

    record = task.valid[best]
    store.add([Record(record.features, Status.OK, (record.latency_s / 2,), 1e-4)])
    assert search(store, 0).tasks[LARGE].leader() == best
