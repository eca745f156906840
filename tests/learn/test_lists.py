from collections import Counter
from dataclasses import replace

import numpy as np

from crosstune.learn.lists import KernelLists, MixedLists, labels
from crosstune.records.types import Status
from tests.learn.synthetic import DEVICE, on, trials


def test_labels_divide_out_drift_and_give_failures_zero():
    base = trials(64, 1)[0]
    timings = [(1.0, 1.0), (2.0, 2.0), (4.0, 1.0), (0.0, 1.0)]
    records = [replace(base, times_s=(t,), reference_s=reference) for t, reference in timings]
    records.append(replace(base, status=Status.WRONG, times_s=(0.1,)))
    assert labels(records).tolist() == [1, 1, 0.25, 0, 0]


def test_a_list_holds_one_kernel_on_one_device():
    other = replace(DEVICE, threads=1)
    moved = [replace(r, features=replace(r.features, device=other)) for r in trials(64, 3)]
    sampler = KernelLists(np.random.default_rng(0), lists=4, items=8)
    lengths = set()
    for lists in sampler.draw(trials(64, 20) + trials(512, 5) + moved, 10):
        candidates = iter(lists.candidates)
        for length in lists.mask.sum(1):
            members = [next(candidates) for _ in range(length)]
            assert len({(member.kernel, member.device) for member in members}) == 1
            lengths.add(length)
    assert lengths == {8, 5, 3}


def test_new_and_fast_records_are_drawn_more_often():
    records = trials(64, 210)
    sampler = KernelLists(np.random.default_rng(0), lists=4, items=8)
    list(sampler.draw(records[:200], 1))
    draws = Counter(id(c) for lists in sampler.draw(records, 100) for c in lists.candidates)
    old = sorted(records[:200], key=lambda record: record.cost)
    new, fast, slow = (
        sum(draws[id(record.features)] for record in part)
        for part in (records[200:], old[:10], old[-10:])
    )
    assert min(new, fast) > 3 * slow > 0


def test_spread_draws_the_few_slow_records_of_a_search_more_often():
    base = trials(64, 200)
    records = [replace(r, times_s=(2.0**at if at < 10 else 1.0,)) for at, r in enumerate(base)]
    sampler = KernelLists(np.random.default_rng(0), lists=4, items=8, spread=0.5)
    draws = Counter(id(c) for lists in sampler.draw(records, 100) for c in lists.candidates)
    slow, usual = (sum(draws[id(r.features)] for r in p) for p in (records[:10], records[-10:]))
    assert slow > 4 * usual > 0


def test_a_mixed_list_holds_one_devices_kernels_with_their_own_labels():
    records = trials(64, 4) + trials(512, 4) + on("other", trials(64, 3))
    (lists,) = MixedLists(np.random.default_rng(0), 16).draw(records, 1)
    assert lists.mask.sum(1).tolist() == [8, 3]
    assert (lists.labels == 1).sum(1).tolist() == [2, 1]
