import numpy as np
import pytest

from crosstune.check.inputs import sample_inputs
from crosstune.frontend.source import open_model
from tests.frontend.models import run_reference, write

WEIGHTS = {
    "big": np.ones((50, 30), np.float32),
    "small": np.ones((7, 30), np.float32),
    "flat": np.array([-1]),
    "column": np.array([-1, 1]),
    "fifteen_rows": np.array([15, 100]),
    "two": np.array(2),
    "zero": np.array(0),
    "off_on": np.array([0, 1], np.float32),
    "one": np.array(1, np.float32),
    "penalty": np.array(-10000, np.float32),
}


def sample(folder, name, dtype, body):
    """The sample for a model with one input. ONNX Runtime refuses an index out of range."""
    graph = f"({dtype}[4, 400] {name}) => (float[?] y) {{ {body}  y = Reshape(r, flat) }}"
    source = open_model(write(folder, graph, WEIGHTS))
    inputs = sample_inputs(source, 0)
    run_reference(source.path, inputs)
    return inputs[name]


@pytest.mark.parametrize(
    ("dtype", "body", "extent"),
    [
        ("int64", "r = Gather(big, x)", 50),
        ("int64", "r = Gather<axis=-1>(small, x)", 30),
        ("int32", "c = Cast<to=7>(x)  f = Reshape(c, flat)  r = Gather(big, f)", 50),
        ("float", "c = Cast<to=7>(x)  r = Gather(big, c)", 50),
        ("int64", "a = Gather(big, x)  b = Gather(small, x)  r = Add(a, b)", 7),
        ("int64", "s = Add(x, two)  r = Gather(small, s)", 5),
        ("int64", "r = GatherElements<axis=1>(small, x)", 30),
        ("int64", "c = Reshape(x, column)  r = GatherND(big, c)", 50),
        ("int64", "t = Reshape(big, fifteen_rows)  r = Gather(t, x)", 15),
        ("int64", "r = OneHot(x, two, off_on)", 2),
        ("int64", "pad = Equal(x, zero)  r = Gather(big, x)", 50),
    ],
)
def test_indices_cover_the_smallest_table(tmp_path, dtype, body, extent):
    assert np.unique(sample(tmp_path, "x", dtype, body)).tolist() == list(range(extent))


def test_structure_outranks_a_name(tmp_path):
    assert sample(tmp_path, "masked_ids", "int64", "r = Gather(big, masked_ids)").max() == 49


@pytest.mark.parametrize(
    ("name", "dtype", "body"),
    [
        ("x", "int64", "c = Cast<to=1>(x)  r = Sub(one, c)"),
        ("x", "int64", "e = Equal(x, zero)  r = Where(e, penalty, one)"),
        ("x", "float", "s = Sub(one, x)  r = Mul(s, penalty)"),
        ("x", "float", "b = Cast<to=9>(x)  r = Where(b, one, penalty)"),
        ("x", "bool", "r = Where(x, one, penalty)"),
        ("pad_mask", "float", "r = Mul(pad_mask, one)"),
    ],
)
def test_masks_are_ones_with_a_padded_tail(tmp_path, name, dtype, body):
    mask = sample(tmp_path, name, dtype, body)
    lengths = mask.sum(axis=1, keepdims=True)
    np.testing.assert_array_equal(mask, np.arange(400) < lengths)
    assert lengths.min() >= 300 and lengths.max() < 400 and len(np.unique(lengths)) > 1


@pytest.mark.parametrize("body", ["r = Sub(one, x)", "r = Gather(x, two)"])
def test_other_floats_are_standard_normal(tmp_path, body):
    x = sample(tmp_path, "x", "float", body)
    assert (x.mean(), x.std()) == pytest.approx((0, 1), abs=0.1)


def test_other_integers_vary_and_can_divide(tmp_path):
    x = sample(tmp_path, "x", "int64", "q = Div(two, x)  r = Cast<to=1>(q)")
    assert np.unique(x).tolist() == list(range(1, 10))


def test_scalars_are_arrays(tmp_path):
    graph = "(bool c, float a, int64 i) => (float y) { g = Gather(off_on, i)  y = Where(c, a, g) }"
    inputs = sample_inputs(open_model(write(tmp_path, graph, WEIGHTS)), 0)
    assert [(type(x), x.shape) for x in inputs.values()] == [(np.ndarray, ())] * 3


def test_bert_gets_tokens_a_mask_and_segments_that_follow_the_seed():
    source = open_model("zoo:bert-tiny")
    ids, mask, segments = sample_inputs(source, 0).values()
    assert 25000 < ids.max() < 30522
    assert (mask[0, 0], mask[0, -1]) == (1, 0)
    assert np.unique(segments).tolist() == [0, 1]
    np.testing.assert_array_equal(sample_inputs(source, 0)["input_ids"], ids)
    assert (sample_inputs(source, 1)["input_ids"] != ids).mean() > 0.9


@pytest.mark.parametrize(
    ("integers", "node", "values"),
    [
        ("int32[40] n", "LSTM<hidden_size=1>(steps, gates, gates, , n)", range(1, 4)),
        ("int64[40] n", "ReverseSequence(steps, n)", range(1, 4)),
        ("int64[40] n", "RoiAlign(images, boxes, n)", range(3)),
        ("int32[40] n", "com.microsoft.Attention<num_heads=1>(words, three, bias, n)", range(1, 4)),
        ("int32[80] n", "com.microsoft.Attention<num_heads=1>(words, three, bias, n)", range(4)),
        (
            "int32[20,2] n",
            "com.microsoft.EmbedLayerNormalization(n, , rows, rows, , one, one)",
            range(3),
        ),
        ("int64[40] n", "SoftmaxCrossEntropyLoss(scores, n)", range(3)),
    ],
)
def test_lengths_batch_indices_and_ids_fit_their_use(integers, node, values, tmp_path):
    shapes = {"steps": (3, 40, 1), "gates": (1, 4, 1), "images": (3, 1, 4, 4), "boxes": (40, 4)}
    shapes |= {"words": (40, 3, 1), "three": (1, 3), "bias": (3,), "rows": (3, 1), "one": (1,)}
    weights = {
        name: np.ones(shape, np.float32) for name, shape in (shapes | {"scores": (40, 3)}).items()
    }
    results = "r, lengths" if "Embed" in node else "r"
    graph = f"({integers}) => (float[?] y) {{ {results} = {node}  y = Reshape(r, flat) }}"
    source = open_model(write(tmp_path, graph, weights | {"flat": np.array([-1])}))
    inputs = sample_inputs(source, 0)
    assert np.isfinite(run_reference(source.path, inputs)[0]).all()
    assert set(inputs["n"].flat) == set(values)
