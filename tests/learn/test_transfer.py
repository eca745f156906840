from dataclasses import replace

import numpy as np
import pytest
import torch

from crosstune.knowledge.adaptation import LR_SCALE, RETENTION
from crosstune.learn import training, weights
from crosstune.learn.metrics import pairwise_accuracy
from crosstune.learn.models import catalogue
from crosstune.learn.models.mamba import mamba
from crosstune.learn.transfer import ckd, moses
from crosstune.learn.transfer.methods import METHODS, TransferSetup
from tests.learn.synthetic import DEVICE, lowering, on, trials

OLD = trials(64, 300)
# On this device, wide tiles are slow.
NEW = on(
    "narrow",
    [replace(r, times_s=(r.cost * dict(r.candidate.decisions)["columns"],)) for r in OLD],
    registers=8,
    cores=16,
)


def accuracy(model, records):
    held_out = records[200:]
    scores = model.score([record.features for record in held_out])
    return pairwise_accuracy(scores, [record.cost for record in held_out])


def saved(model):
    return weights.to_bytes(weights.TrainedModel(model, (), frozenset()))


@pytest.fixture(scope="module")
def source():
    return training.train(mamba(), OLD[:200], 200)


@pytest.fixture(scope="module")
def adapted(source):
    setup, before = TransferSetup(NEW[:200], steps=200, earlier=OLD[:200]), saved(source)
    models = {method: training.transfer(source, method, setup) for method in METHODS}
    assert saved(source) == before
    return models


@pytest.mark.parametrize("method", METHODS)
def test_every_method_learns_the_new_device(source, adapted, method):
    assert accuracy(adapted[method], NEW) > max(0.75, accuracy(source, NEW) + 0.1)


@pytest.mark.parametrize("method", ["ckd", "mtl"])
def test_it_forgets_less_than_fine_tuning(source, adapted, method):
    assert accuracy(adapted[method], OLD) > accuracy(source, OLD) - 0.05
    assert accuracy(adapted[method], OLD) > accuracy(adapted["finetune"], OLD) + 0.05


def cached(megabytes, records):
    return on(f"{megabytes} MB", records, l3_bytes=megabytes << 20)


def test_the_products_retention_keeps_a_device_that_differs_in_one_cache_alone():
    old, new = cached(32, OLD), cached(36, NEW)
    known = training.train(mamba(), old[:200], 200)
    loose, firm = (
        training.transfer(
            known.copy(0, LR_SCALE), "ckd", TransferSetup(new[:200], steps=200, retention=retention)
        )
        for retention in (ckd.Retention(), RETENTION)
    )
    assert accuracy(firm, new) > 0.8
    assert accuracy(firm, old) > accuracy(known, old) - 0.02 > accuracy(loose, old)


def test_an_ancestor_brings_back_what_an_earlier_transfer_lost(source, adapted):
    forgetful = adapted["finetune"]
    plain, held = (
        training.transfer(forgetful, "ckd", TransferSetup(NEW[:200], steps=200, retention=x))
        for x in (ckd.Retention(), ckd.Retention(ancestor=source))
    )
    assert accuracy(held, OLD) > accuracy(source, OLD) - 0.05 > accuracy(plain, OLD)


def test_shrinking_keeps_a_share_of_each_change(source, adapted):
    model = adapted["finetune"].copy(0)
    model.shrink_towards(source, 0.25)
    old, new, between = (x.state()[1] for x in (source, adapted["finetune"], model))
    for name in (x for x in old if x.startswith("network.")):
        assert between[name] == pytest.approx(0.75 * old[name] + 0.25 * new[name], abs=1e-6)


@pytest.mark.parametrize(
    ("new", "nearest", "confined", "expected"),
    [
        (24, 0, False, [4, 8, 16, 32]),
        (24, 2, False, [32, 4, 16, 8, 32, 16, 16, 32]),
        (8, 0, False, [4, 16, 32]),
        (256, 1, False, [32, 4, 32, 8, 32, 16, 32, 32]),
        (256, 1, True, [16, 4, 16, 8, 16, 16]),  # It is shown as 32.
    ],
)
def test_the_closest_devices_are_recalled_most_but_never_one_that_looks_the_same(
    new, nearest, confined, expected
):
    model = mamba()
    for size in (4, 8, 16, 32):
        model.train(cached(size, OLD[:10]), 1)
    if confined:
        model.network.trunk.clamp_devices(model.devices.values())
    recall_order = ckd.recall_order(model, [replace(DEVICE, l3_bytes=new << 20)], nearest)
    assert [device.l3_bytes >> 20 for device in recall_order] == expected


def test_the_knowledge_base_does_not_grow_and_keeps_its_importance(source, adapted, tmp_path):
    before, after = (
        {n: x.shape for n, x in m.state()[1].items()} for m in (source, adapted["ckd"])
    )
    assert before == after and len(saved(adapted["ckd"])) < 1e6
    (tmp_path / "m").write_bytes(saved(adapted["ckd"]))
    loaded = weights.load(tmp_path / "m").model.importance
    assert all((loaded[name] >= values).all() for name, values in source.importance.items())
    assert not source.importance["trunk.embed_device"].any()
    assert loaded["trunk.embed_device"].any()


def test_an_unseen_device_is_scored_as_the_only_one_seen(source):
    scores = [source.score([record.features for record in group]) for group in (OLD, NEW)]
    assert np.array_equal(*scores)


def test_the_active_column_reads_the_knowledge_base_through_its_gates(source):
    candidates = [record.features for record in NEW[:8]]
    column = ckd.ActiveColumn(source.copy(0))
    with column.linked(), torch.no_grad():
        shut = column.outputs(candidates)
        column.links[0].alpha.fill_(1)
        opened = column.outputs(candidates)
    np.testing.assert_allclose(shut, source.score(candidates), atol=1e-6)
    assert not torch.allclose(shut, opened)


def test_moses_steps_half_of_the_weights_and_only_decays_the_rest(source):
    model = source.copy(0)
    moses.learn(model, NEW[:200], 5, lambda done: None)
    before, after = (
        torch.cat([w.detach().flatten() for w in m.network.parameters()]) for m in (source, model)
    )
    kept = (after / before)[before != 0]
    decayed = (kept < 1) & (kept > 0.998)
    assert 0.5 <= decayed.float().mean() < 0.6


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["tlp", "joint", "tenset-mlp", "mamba"])
def test_any_network_can_be_moved_to_a_device_with_new_features(name, method):
    model = training.train(catalogue.create(name, 0, lowering), OLD[:20], 2)
    sample = on("new", trials(64, 20, misleading=True), cores=8)
    moved = training.transfer(model, method, TransferSetup(sample, steps=4, earlier=OLD[:20]))
    candidates = [record.features for record in sample]
    assert np.isfinite(moved.score(candidates)).all()
    assert not np.array_equal(moved.score(candidates), model.score(candidates))
