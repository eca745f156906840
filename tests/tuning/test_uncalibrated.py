"""int8 with none of the user's inputs: nothing is built in from noise, or reported from it."""

import zipfile

import numpy as np
import onnx
import pytest
import tokenizers

import crosstune
from crosstune.check import accuracy, reference
from crosstune.check.text import TextInputs, tokenizer_of
from crosstune.commands.bench import bench
from crosstune.commands.info import info
from crosstune.frontend.source import open_model
from crosstune.graph.quantization import _rounded_keeping_sums
from crosstune.kernel.geometry import reduces_rows
from crosstune.measure.host import host_device
from crosstune.report.results import bench_summary, print_info, tuning_summary
from crosstune.tuning.mix_trials import MixTrials
from tests.compiling import narrowed, parse
from tests.tuning.quantizing import BOTTLENECK_SHAPES, float_model

pytestmark = [
    pytest.mark.usefixtures("without_workers", "int8_is_fastest"),
    pytest.mark.filterwarnings("ignore:.*no dot product"),
]

ONE_IMAGE = {"x": (1, 3, 18, 22)}
# Tokens that are masked out give values that int8 gets all wrong.
ENCODER = """(int64[batch,length] input_ids, int64[batch,length] attention_mask)
    => (float[batch,length,32] y) { x = Gather(table, input_ids)  y = MatMul(x, w) }"""


@pytest.fixture
def int8_is_fastest(monkeypatch):
    """With no dot product, float32 could be the faster for such small layers."""

    def latencies_s(trials, precision):
        return dict.fromkeys(trials.layers, 1 if precision == "int8" else 2)

    monkeypatch.setattr(MixTrials, "latencies_s", latencies_s)


def tuned(model, folder, **options):
    onnx.save(model, folder / "model.onnx")
    options = {"precision": "int8", "trials": 0, "threads": 2} | options
    return crosstune.tune(folder / "model.onnx", folder / "model.ct", **options)


def error_on(result, feed):
    expected = reference.open_session(result.path.with_suffix(".onnx"), 1, True)(feed)
    return max(accuracy.errors([crosstune.load(result.path).run(None, feed)], [expected]))


def pixels(count, seed=0):
    return {"x": np.random.default_rng(seed).integers(256, size=(count, 3, 18, 22)).astype("f")}


def test_each_image_has_its_own_scales_so_that_none_is_clipped(tmp_path):
    result = tuned(float_model("bottleneck"), tmp_path, shapes=BOTTLENECK_SHAPES)
    assert {layer.precision for layer in result.layers} == {"int8"}
    model, x = crosstune.load(result.path), pixels(4)["x"]
    for factor in (1e-4, 1, 1e4):
        assert error_on(result, {"x": x * np.float32(factor)}) < 0.04
    (plain,) = model.run(None, {"x": x})
    (mixed,) = model.run(None, {"x": x * np.float32([1, 1e3, 0, 1]).reshape(4, 1, 1, 1)})
    np.testing.assert_array_equal(mixed[[0, 3]], plain[[0, 3]])
    assert not mixed[2].any()


def test_scaling_keeps_the_layers_fused(tmp_path):
    onnx.save(float_model("bottleneck"), tmp_path / "model.onnx")
    source = open_model(tmp_path / "model.onnx", ONE_IMAGE)
    kernels = [call.kernel for call in narrowed(source, host_device(None, 2), "int8").calls]
    assert sum(map(reduces_rows, kernels)) == 2 and "expand" in {x.op for x in kernels}


def test_noise_shapes_no_weight_and_gives_no_figure(tmp_path, capsys):
    weights = []
    for seed in (0, 1):
        result = tuned(float_model("bottleneck"), tmp_path, shapes=ONE_IMAGE, seed=seed)
        with zipfile.ZipFile(result.path) as archive:
            weights.append(archive.read("weights.bin"))
    assert weights[0] == weights[1]
    assert (result.checked, result.error, result.error_inputs) == (True, None, "generated")
    print_info(info(result.path))
    assert "unmeasured" in capsys.readouterr().out
    assert "UNMEASURED. Measure it with `crosstune bench" in tuning_summary(result)

    source = str(tmp_path / "model.onnx")
    assert "UNMEASURED" in bench_summary(on_noise := bench(result.path, source))
    np.savez(tmp_path / "real.npz", **pixels(1))
    on_real = bench(result.path, source, inputs=tmp_path / "real.npz")
    assert (on_noise.error, on_real.error) == (None, pytest.approx(error_on(result, pixels(1))))


@pytest.mark.parametrize(("count", "is_clipped"), [(1, False), (6, False), (16, True)])
def test_only_enough_of_the_users_images_fix_a_range(count, is_clipped, tmp_path):
    feeds = [pixels(1, seed) for seed in range(count)]
    result = tuned(float_model("bottleneck"), tmp_path, shapes=ONE_IMAGE, calibrate=feeds)
    assert result.error_inputs == "real" and 0 < result.error < 0.04
    assert (error_on(result, {"x": 10 * feeds[0]["x"]}) > 0.1) == is_clipped
    if is_clipped:  # Noise is unlike what it was calibrated on, and cannot judge it.
        with pytest.warns(UserWarning, match="not checked: it was tuned on real inputs"):
            assert bench(result.path, str(tmp_path / "model.onnx")).checked_against is None


def test_rounding_keeps_each_columns_sum():
    weights = np.random.default_rng(0).uniform(-126, 126, (3, 3, 50, 8)).astype("f")
    weights[..., 0] = 0.3
    rounded = _rounded_keeping_sums(weights)
    assert (rounded % 1 == 0).all() and np.abs(rounded - weights).max() < 1
    assert np.abs((rounded - weights).sum((0, 1, 2))).max() <= 0.501


def save_tokenizer(folder):
    """Letters are 3 to 28, and any other character is 1."""
    pieces = ["[PAD]", "[UNK]", "[CLS]", *"abcdefghijklmnopqrstuvwxyz"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="[UNK]"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "[CLS] $A", "[CLS] $A [CLS]:1 $B:1", [("[CLS]", 2)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))


def test_a_model_with_a_tokenizer_is_judged_on_text_without_its_padding(tmp_path):
    rng = np.random.default_rng(0)
    table, w = rng.standard_normal((200, 32), "f"), rng.standard_normal((32, 32), "f")
    # Padding, and the tokens that no text has, hold large values that cancel in the product.
    w[1] = -1.004 * w[0]
    table[0, :2] = table[29:, :2] = 1000
    shapes = dict.fromkeys(("input_ids", "attention_mask"), (range(1, 5), range(1, 41)))
    save_tokenizer(tmp_path)
    result = tuned(parse(ENCODER, table=table, w=w), tmp_path, shapes=shapes)
    assert [layer.precision for layer in result.layers] == ["int8"]
    assert result.error_inputs == "real" and 0 < result.error < 0.02
    padding = dict.fromkeys(shapes, np.zeros((1, 4), np.int64))
    assert error_on(result, padding) > 0.1
    assert bench(result.path, str(tmp_path / "model.onnx")).error == pytest.approx(result.error)


@pytest.mark.parametrize("length", [1, 2, 13, 300])
def test_text_fills_any_length_as_the_tokenizer_would(length, tmp_path):
    text = ENCODER.replace("attention_mask)", "attention_mask, int32[batch,length] token_type_ids)")
    onnx.save(parse(text, table=(29, 32), w=(32, 32)), tmp_path / "model.onnx")
    save_tokenizer(tmp_path)
    source = open_model(tmp_path / "model.onnx", {"input_ids": (6, length)})
    feed = next(TextInputs(source, tokenizer_of(source), 0, 0).feeds(source))
    ids, mask, types = feed.values()
    assert (ids[:, 0] == 2).all() and mask[0].all() and np.array_equal(ids > 0, mask > 0)
    assert (types.dtype, types.any(), mask.all()) == (np.int32, length > 12, length == 1)
