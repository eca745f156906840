"""Exports of safetensors, against the model in PyTorch."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import crosstune
from crosstune.frontend.pretrained.model import PretrainedModel
from crosstune.frontend.pretrained.trace import TracedSizes
from crosstune.frontend.source import open_model
from crosstune.tuning.pretrained import where_faithful
from tests.frontend.test_hub import TINY, hub  # noqa: F401

pytestmark = pytest.mark.usefixtures("without_workers")

NAME = "hf:owner/name"
SHAPES = {"input_ids": (range(1, 5), range(1, 65))}


@pytest.fixture
def repository(hub):  # noqa: F811
    hub.files = ["config.json", "model.safetensors"]
    return hub.folder


@pytest.fixture
def big_bird(repository):
    """Past 28 tokens its attention is sparse, unless it has ever read fewer."""
    sizes = {"vocab_size": 40, "max_position_embeddings": 64, "type_vocab_size": 1, **TINY}
    torch.manual_seed(0)
    config = transformers.BigBirdConfig(
        block_size=4, num_random_blocks=1, initializer_range=0.5, sep_token_id=3, **sizes
    )
    transformers.BigBirdModel(config).save_pretrained(repository)
    return repository


def assert_as_pytorch(result, folder, length):
    tokens = np.random.default_rng(length).integers(40, size=(1, length))
    expected = transformers.AutoModel.from_pretrained(folder)(torch.tensor(tokens))[0].detach()
    feed = {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}
    np.testing.assert_allclose(crosstune.load(result.path).run(None, feed)[0], expected, atol=1e-4)


def test_a_range_ends_where_the_model_takes_another_way(big_bird):
    with pytest.warns(UserWarning, match=r"input_ids=1\.\.32x1\.\.64.* for 1\.\.32x1\.\.28\."):
        result = crosstune.tune(NAME, big_bird / "model.ct", trials=0)
    assert result.ranges["input_ids"] == "1..32x1..28"
    assert_as_pytorch(result, big_bird, 28)


def test_a_fixed_shape_takes_its_own_way(big_bird):
    result = crosstune.tune(NAME, big_bird / "model.ct", trials=0, shapes={"input_ids": (1, 48)})
    assert_as_pytorch(result, big_bird, 48)


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    return tmp_path_factory.mktemp("exports")


@pytest.fixture
def bert(repository, exports, monkeypatch):
    """The tests share its export, and none of the verdicts on that."""
    monkeypatch.setenv("CROSSTUNE_HOME", str(exports))
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=40, max_position_embeddings=64, **TINY)
    transformers.BertModel(config).save_pretrained(repository)
    source = open_model(NAME, SHAPES, ranged=True)
    copy = source.path.parent.with_name(repository.name)
    return replace(source, path=shutil.copytree(source.path.parent, copy) / source.path.name)


def differ_where(monkeypatch, differs):
    run = PretrainedModel.run

    def changed(self, inputs):
        shift = 0.1 * differs(*inputs["input_ids"].shape)
        return {name: x + np.float32(shift) for name, x in run(self, inputs).items()}

    monkeypatch.setattr(PretrainedModel, "run", changed)


@pytest.mark.parametrize(
    ("differs", "branch", "left"),
    [
        (lambda rows, length: length > 41, [], (range(1, 5), range(1, 42))),
        (lambda rows, length: length == 1, [], (range(1, 5), range(2, 65))),
        (lambda rows, length: rows == 1, [], (range(2, 5), range(1, 65))),
        (lambda rows, length: length == 32, [32], (range(1, 5), range(1, 32))),
        (lambda rows, length: length % 2 == 0, [*range(2, 65, 2)], (range(1, 5), range(1, 64, 2))),
        (lambda rows, length: length > 60, [32], (range(1, 5), range(1, 61))),
    ],
)
def test_sizes_that_differ_are_left_out(bert, differs, branch, left, monkeypatch):
    TracedSizes.read(bert.path)._replace(branches=[("length", branch)]).write(bert.path)
    differ_where(monkeypatch, differs)
    with pytest.warns(UserWarning, match="It is tuned for"):
        assert where_faithful(bert).ranges.values == left


def test_an_export_that_differs_where_it_was_traced_is_refused(bert, monkeypatch):
    differ_where(monkeypatch, lambda rows, length: True)
    with pytest.raises(crosstune.MismatchError, match=r"2x11.*not faithful"):
        where_faithful(bert)


def test_the_comparison_is_made_once(bert, monkeypatch):
    assert where_faithful(bert) == bert
    monkeypatch.delattr(PretrainedModel, "run")
    assert where_faithful(bert) == bert
