from collections import Counter
from dataclasses import replace

import pytest

from crosstune.learn import pruning
from crosstune.records.types import Status
from tests.learn.synthetic import trials


def with_kernel(records, **changes):
    kernel = replace(records[0].kernel, **changes)
    return [replace(r, features=replace(r.features, kernel=kernel)) for r in records]


VALID = trials(64, 120) + with_kernel(trials(64, 40), op="conv")
REPEATS = [replace(record, times_s=(1.0,)) for record in VALID[:20]]
FAILED = [replace(record, status=Status.CRASH) for record in trials(96, 20)]
RECORDS = VALID + REPEATS + FAILED


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(pruning, "_STEPS", 5)


def test_failures_and_repeats_go_first():
    assert pruning.prune(RECORDS, 0.9, "verma", 0) == VALID


def test_each_operator_kind_keeps_its_share_in_order_and_by_seed():
    kept = pruning.prune(RECORDS, 0.4, "verma", 0)
    assert Counter(record.kernel.op for record in kept) == {"matmul": 60, "conv": 20}
    assert kept == [record for record in VALID if record in kept]
    assert (
        kept == pruning.prune(RECORDS, 0.4, "verma", 0) != pruning.prune(RECORDS, 0.4, "verma", 1)
    )


def test_a_kernel_with_more_arithmetic_keeps_more():
    records = with_kernel(trials(64, 100), flops=2) + with_kernel(trials(64, 100), flops=2**30)
    kept = Counter(record.kernel.flops for record in pruning.prune(records, 0.3, "verma", 0))
    assert kept[2**30] > 3 * kept[2]


def test_the_control_draws_from_everything():
    kept = pruning.prune(RECORDS, 0.5, "random", 0)
    assert len(kept) == 100 and any(record.status is Status.CRASH for record in kept)
