from dataclasses import replace

import numpy as np
import pytest
import torch

from crosstune.learn import teaching, weights
from crosstune.learn.metrics import pairwise_accuracy
from crosstune.learn.models import catalogue
from crosstune.learn.models.mamba import mamba
from crosstune.learn.transfer import ckd, moses
from crosstune.learn.transfer.methods import METHODS, Lesson
from tests.learn.synthetic import lowering, on, trials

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
    return teaching.train(mamba(), OLD[:200], 200)


@pytest.fixture(scope="module")
def adapted(source):
    lesson, before = Lesson(NEW[:200], 200, earlier=OLD[:200]), saved(source)
    models = {method: teaching.adapt(source, method, lesson) for method in METHODS}
    assert saved(source) == before
    return models


@pytest.mark.parametrize("method", METHODS)
def test_every_method_learns_the_new_device(source, adapted, method):
    assert accuracy(adapted[method], NEW) > max(0.75, accuracy(source, NEW) + 0.1)


@pytest.mark.parametrize("method", ["ckd", "mtl"])
def test_it_forgets_less_than_fine_tuning(source, adapted, method):
    assert accuracy(adapted[method], OLD) > accuracy(source, OLD) - 0.05
    assert accuracy(adapted[method], OLD) > accuracy(adapted["finetune"], OLD) + 0.05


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
    model = teaching.train(catalogue.create(name, 0, lowering), OLD[:20], 2)
    sample = on("new", trials(64, 20, misleading=True), cores=8)
    moved = teaching.adapt(model, method, Lesson(sample, 4, earlier=OLD[:20]))
    candidates = [record.features for record in sample]
    assert np.isfinite(moved.score(candidates)).all()
    assert not np.array_equal(moved.score(candidates), model.score(candidates))
