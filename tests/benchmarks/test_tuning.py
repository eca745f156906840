import statistics

import numpy as np

from benchmarks.corpus import files
from benchmarks.stock_metaschedule import spread
from benchmarks.tuning import arms, pools, replay
from benchmarks.tuning.arms import Arm
from benchmarks.tuning.curves import Point, latency_at, speedup
from crosstune.learn.evaluation import rankable
from crosstune.learn.models.mamba import mamba
from crosstune.learn.models.random_model import RandomCostModel
from crosstune.records import parquet

BASELINE = [Point(0, 1, 20.0), Point(100, 60, 10.2), Point(1000, 600, 10.0)]


def test_a_speed_up_runs_from_when_each_first_came_within_three_percent():
    run = [Point(0, 2, 12.0), Point(20, 6, 10.25), Point(50, 12, 9.0)]
    assert speedup(run, BASELINE) == (5, 10)
    assert speedup(BASELINE, run) is None
    assert speedup([Point(0, 3, 9.0)], BASELINE) == (100, 20)


def test_metaschedule_is_judged_only_once_every_kernel_has_had_a_batch():
    batches = [(64 * n, 60.0 * n) for n in range(1, 24)]
    assert [made // 64 for made, _ in spread(batches, 11)] == [11, 13, 15, 17, 19, 21, 23]
    assert spread(batches, 22) == batches[-2:]
    assert spread(batches, 30) == batches[-1:]


def test_the_latency_at_a_time_is_never_a_later_points():
    assert [latency_at(BASELINE, seconds) for seconds in (0.5, 59, 60)] == [None, 20.0, 10.2]


def test_in_replay_the_learning_search_ends_near_the_best_and_ahead_of_random_picks():
    """From nothing, since the shipped model knows the corpus. It catches a loop that gets worse."""
    records = parquet.read(files.path_for("AMD EPYC (family 25, model 17)"))
    groups = rankable(r for r in records if (r.device.vector_bits, r.device.threads) == (512, 2))
    own = {g[0].kernel: g for g in groups if len(g) > 55 and g[0].kernel.flops > 5e7}
    kernels = dict.fromkeys(sorted(own, key=lambda kernel: kernel.key)[:12], 1)

    def excess(make):
        runs = [replay.curve(Arm(make(seed)), kernels, own, 144, seed) for seed in range(3)]
        return np.mean([run[-1].latency_s for run in runs]) - 1

    assert excess(mamba) < min(0.05, 0.75 * excess(RandomCostModel))


def test_in_replay_the_product_starts_and_ends_near_the_best_on_networks_that_it_has_not_seen():
    stored, firsts = pools.load(), []
    for kernels in stored.networks.values():
        ours, blind = (
            replay.curve(arms.make(name, 0), kernels, stored.records, 8 * len(kernels), 0)
            for name in ("crosstune", "random")
        )
        assert ours[0].latency_s < 1.25 and ours[-1].latency_s < min(1.08, blind[-1].latency_s)
        firsts.append(ours[0].latency_s)
    assert statistics.geometric_mean(firsts) < 1.13  # Without pretraining it is 1.16.
