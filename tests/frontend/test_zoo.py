import math
from collections import Counter

import numpy as np
import onnx
import pytest

from benchmarks.networks import NETWORKS
from crosstune.check.inputs import sample_inputs
from crosstune.frontend import zoo
from crosstune.frontend.source import open_model
from tests.frontend.models import run_reference

# Trainable parameters, as torchvision and Transformers count them.
PUBLISHED = {
    "resnet18": 11_689_512,
    "resnet50": 25_557_032,
    "resnext50": 25_028_904,
    "mobilenetv2": 3_504_872,
    "bert-tiny": 4_385_920,
    "efficientnet": 5_288_548,
    "mobilenetv3": 5_483_032,
}


@pytest.fixture(scope="module", params=[*PUBLISHED, "vit", "odd-resnet"])
def network(request, tmp_path_factory):
    name = request.param
    model = NETWORKS[name]() if name in NETWORKS else zoo.build(name)
    path = tmp_path_factory.mktemp("zoo") / "model.onnx"
    onnx.save(model, path)
    yield name, model, open_model(path)
    path.unlink()


def parameters(model):
    statistics = {
        name for n in model.graph.node if n.op_type == "BatchNormalization" for name in n.input[3:]
    }
    return sum(math.prod(t.dims) for t in model.graph.initializer if t.name not in statistics)


def test_networks_are_valid_and_have_the_published_size(network):
    name, model, source = network
    onnx.checker.check_model(source.path)
    if name in PUBLISHED:
        assert parameters(model) == PUBLISHED[name]


def test_activations_keep_unit_scale_and_outputs_follow_the_input(network):
    _, model, source = network
    probed = onnx.ModelProto()
    probed.CopyFrom(model)
    for node in model.graph.node:
        if node.op_type.endswith("Normalization") and node.output[0] not in source.output_names:
            probed.graph.output.add(name=node.output[0])
    first = run_reference(probed, sample_inputs(source, 0))
    second = run_reference(source.path, sample_inputs(source, 1))
    assert all(0.1 < np.sqrt(np.mean(value**2)) < 3 for value in first)
    for a, b, declared in zip(first, second, model.graph.output, strict=False):
        assert list(a.shape) == [dim.dim_value for dim in declared.type.tensor_type.shape.dim]
        assert (a - b).std() > 0.05 * a.std()


@pytest.mark.parametrize(
    ("name", "shapes"),
    [("mobilenetv2", {"input": (1, 3, 64, 96)}), ("bert-tiny", {"input_ids": (1, 16)})],
)
def test_an_error_in_any_layer_would_fail_the_check(name, shapes):
    inputs = sample_inputs(open_model(f"zoo:{name}", shapes), 0)
    model = zoo.build(name, shapes)
    expected = run_reference(model, inputs)
    layers = [tensor for tensor in model.graph.initializer if len(tensor.dims) > 1]
    for tensor in layers[::4]:
        original = tensor.raw_data
        tensor.raw_data = (np.frombuffer(original, np.float32) * 1.02).tobytes()
        actual = run_reference(model, inputs)
        tensor.raw_data = original
        assert not all(
            np.allclose(a, e, rtol=1e-3, atol=1e-4 * np.abs(e).max())
            for a, e in zip(actual, expected, strict=True)
        ), tensor.name


@pytest.mark.parametrize(
    ("name", "single", "batched"),
    [
        ("mobilenetv2", {"input": (1, 3, 32, 48)}, {"input": (3, 3, 32, 48)}),
        ("bert-tiny", {"input_ids": (1, 11)}, {"input_ids": (3, 11)}),
    ],
)
def test_a_batch_is_the_same_network_on_each_row(name, single, batched):
    source = open_model(f"zoo:{name}", batched)
    inputs = sample_inputs(source, 0)
    row = run_reference(zoo.build(name, single), {key: x[2:] for key, x in inputs.items()})
    for whole, part in zip(run_reference(source.path, inputs), row, strict=True):
        np.testing.assert_allclose(whole[2:], part, atol=1e-4)


def test_padded_tokens_do_not_reach_the_pooled_output():
    source = open_model("zoo:bert-tiny")
    inputs = sample_inputs(source, 0)
    changed = inputs | {"input_ids": inputs["input_ids"] * inputs["attention_mask"]}
    before, after = (run_reference(source.path, x) for x in (inputs, changed))
    np.testing.assert_allclose(before[1], after[1], atol=1e-6)
    assert np.abs(before[0] - after[0]).max() > 1


def test_the_vision_transformer_has_six_layers_with_fused_projections():
    counts = Counter(node.op_type for node in NETWORKS["vit"]().graph.node)
    assert [counts[op] for op in ("Split", "MatMul", "LayerNormalization")] == [6, 36, 13]
