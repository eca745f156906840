from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import multi_head_attention_forward, relu

from crosstune.learn.metrics import pairwise_accuracy
from crosstune.learn.models import mamba, tlp
from crosstune.records.types import Primitive
from tests.learn.synthetic import DEVICE, on, trials


def size(model):
    return sum(weight.numel() for weight in model.network.parameters())


def test_it_has_the_published_size_and_mamba_under_a_third_of_it():
    ours = mamba.mamba()
    ours.network.trunk.restore_layout(
        {"device_bounds": [], "derived_features": list(map(str, range(70)))}
    )
    assert size(tlp.tlp()) == pytest.approx(610_000, rel=0.01)
    assert size(ours) < size(tlp.tlp()) / 3


@pytest.mark.parametrize(("kind", "rows"), [("cpu", 25), ("gpu", 40)])
@pytest.mark.parametrize("extra", [0, 50])
def test_sharing_equal_rows_gives_what_the_plain_padded_network_does(kind, rows, extra):
    model, candidate = tlp.tlp(), trials(8, 1)[0].features
    primitives = (*candidate.primitives, *(Primitive("fuse", (n,)) for n in range(extra)))
    candidate = replace(candidate, primitives=primitives, device=replace(DEVICE, kind=kind))
    trunk, head = model.network.trunk, model.network.heads["shared"]
    layers = trunk.layers
    x = torch.from_numpy(np.stack([tlp.row(p) for p in [*primitives, *[None] * rows][:rows]]))
    for layer in (trunk.first, *layers.encoder):
        x = relu(layer(x))
    inner, outer = layers.project, layers.merge
    settings = 256, 8, inner.weight, inner.bias, None, None, False, 0.0, outer.weight, outer.bias
    x = x + multi_head_attention_forward(x, x, x, *settings)[0]
    for layer in layers.residuals:
        x = x + relu(layer(x))
    expected = head.output(head.hidden(x)).sum().item()
    assert model.score([candidate])[0] == pytest.approx(expected, abs=1e-5)


def test_a_row_is_a_one_hot_and_then_raw_numbers():
    row = tlp.row(Primitive("split", (56, 4, 14), ("x",)))
    assert row[:19].tolist() == [1] + [0] * 18
    assert row[19:22].tolist() == [56, 4, 14] and row[22] >= 1 and not row[23:].any()


def test_mtl_tlp_ranks_two_devices_that_disagree():
    records = trials(64, 200)
    opposite = on("opposite", [replace(r, times_s=(1 / r.cost,)) for r in records])
    model = tlp.mtl_tlp()
    model.train(records + opposite, 80)
    assert len(model.network.heads) == 2
    for group in (records, opposite):
        scores = model.score([record.features for record in group])
        assert pairwise_accuracy(scores, [record.cost for record in group]) > 0.65
