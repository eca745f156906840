"""`--precision` and files in a half type, on a CPU."""

import platform
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest

import crosstune
from crosstune.check import accuracy, reference
from crosstune.commands.info import info
from crosstune.frontend.importer import import_layered
from crosstune.frontend.source import open_model
from crosstune.graph.choices import GraphChoices, lower, uniform
from crosstune.graph.quantized_inputs import Sample
from crosstune.kernel.dots import PAIRED, dot_of
from crosstune.measure.host import host_device
from crosstune.runtime import cpu
from crosstune.tuning.mix_trials import MixTrials
from tests.compiling import Built, parse
from tests.tuning.quantizing import feeds, float_model

EXTENSIONS = host_device().extensions
NORMED = """(float[6,40] x) => (float[6,40] y) {
    a = MatMul(x, w1)  n = LayerNormalization(a, gain)  b = MatMul(n, w2)  y = Add(b, n) }"""
NORMED_WEIGHTS = {"w1": (40, 40), "w2": (40, 40), "gain": (40,)}
pytestmark = [
    pytest.mark.usefixtures("without_workers"),
    pytest.mark.filterwarnings("ignore:.*no dot product"),
]


def tuned(model, folder, **options):
    onnx.save(model, folder / "model.onnx")
    return crosstune.tune(folder / "model.onnx", folder / "model.ct", trials=0, **options)


def error_on(result, inputs):
    """Measured apart from `tune`."""
    model = crosstune.load(result.path)
    theirs = reference.Reference(open_model(result.path.with_suffix(".onnx")), 1)
    ours = (model.run(None, feed) for feed in inputs)
    return max(accuracy.errors(ours, (theirs(feed).outputs for feed in inputs)))


def rows(count, seed=0):
    rng = np.random.default_rng(seed)
    return [{"x": rng.standard_normal((6, 40), np.float32)} for _ in range(count)]


@pytest.mark.parametrize("name", ["convnet", "encoder"])
def test_int8_reports_its_error_on_the_inputs_that_chose_nothing(name, tmp_path, monkeypatch):
    def latencies_s(trials, precision):
        """With no dot product, float32 could be the faster for such small layers."""
        return dict.fromkeys(trials.layers, 1 if precision == "int8" else 2)

    monkeypatch.setattr(MixTrials, "latencies_s", latencies_s)
    result = tuned(float_model(name), tmp_path, precision="int8", calibrate=feeds(name))
    assert (result.max_error, result.error_inputs) == (0.1, "real")
    assert result.error == pytest.approx(error_on(result, feeds(name)[1::2]))
    assert 1e-3 < result.error < 0.1
    assert sum(layer.precision == "int8" for layer in result.layers) >= 3
    assert info(result.path).layers == result.layers


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the instruction is x86's")
@pytest.mark.parametrize("name", ["convnet", "encoder"])
@pytest.mark.parametrize("has_samples", [False, True])
def test_without_vnni_weights_are_quantised_to_fit_the_quicker_instruction(
    name, has_samples, tmp_path
):
    onnx.save(float_model(name), tmp_path / "model.onnx")
    model = import_layered(open_model(tmp_path / "model.onnx"), host_device("x86-64-v2"))
    for label, (view, _) in lower(model, GraphChoices(), probed=True).probes.items():
        rows = np.random.default_rng(0).standard_normal((50, view.shape[-1]))
        sample = {label: Sample(rows.min(0), rows.max(0), rows)} if has_samples else {}
        model = replace(model, samples=model.samples | sample)
    network = lower(model, GraphChoices(precisions=uniform(model, "int8")))
    kernels = [x for x in network.kernels.elements() if x.precision == "int8"]
    assert len(kernels) >= 3 and set(map(dot_of, kernels)) == {PAIRED}


def test_a_tight_bound_widens_the_layer_that_loses_most(tmp_path):
    text = """(float[6,40] x) => (float[6,40] y) {
        a = MatMul(x, w1)  r = Relu(x)  b = MatMul(r, small)  c = Tanh(b)  y = Add(a, c) }"""
    small = np.random.default_rng(2).uniform(-1e-3, 1e-3, (40, 40)).astype("f")
    model = parse(text, w1=(40, 40), small=small)
    result = tuned(model, tmp_path, precision="int8", max_error=5e-4)
    assert sorted(layer.precision for layer in result.layers) == ["float32", "int8"]
    assert result.error_inputs == "generated" and error_on(result, rows(4)) < 5e-4


def test_in_int8_no_row_depends_on_another_or_on_the_calibrated_range(tmp_path):
    result = tuned(parse(NORMED, **NORMED_WEIGHTS), tmp_path, precision="int8")
    assert [layer.precision for layer in result.layers] == ["int8"] * 2
    model, (feed,) = crosstune.load(result.path), rows(1)
    louder = {"x": feed["x"] * np.float32([[1], [1e3], [1e-3], [1], [1], [0]])}
    (plain,), (mixed,) = model.run(None, feed), model.run(None, louder)
    np.testing.assert_array_equal(mixed[[0, 3, 4]], plain[[0, 3, 4]])
    assert error_on(result, [louder]) < 0.03
    # Rounding the input; a product; the norm, which rounds its own result; a product.
    assert info(result.path).calls == 4


@pytest.mark.skipif("bf16" not in EXTENSIONS, reason="this CPU has no bfloat16")
@pytest.mark.parametrize("name", ["convnet", "encoder"])
def test_bfloat16_is_as_exact_as_its_digits(name, tmp_path):
    built = Built(float_model(name), tmp_path, precision="bfloat16")
    expected = reference.Reference(built.source, 1)(built.inputs).outputs
    assert 2**-12 < max(accuracy.errors([built.model.run(None, built.inputs)], [expected])) < 2**-5
    assert {kernel.precision for kernel in built.network.kernels} == {"bfloat16", "float32"}


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_file_in_a_half_type_keeps_its_types(dtype, tmp_path):
    rng, name = np.random.default_rng(0), np.dtype(dtype).name
    w = {key: rng.uniform(-0.5, 0.5, x).astype(dtype) for key, x in NORMED_WEIGHTS.items()}
    result = tuned(parse(NORMED.replace("float[", f"{name}["), **w), tmp_path)
    assert (result.checked, result.precision) == (True, name)
    x = rows(1)[0]["x"].astype(dtype)
    (y,) = crosstune.load(result.path).run(None, {"x": x})
    w1, w2, gain = (array.astype(float) for array in w.values())
    a = x.astype(float) @ w1
    n = (a - a.mean(1, keepdims=True)) / a.std(1, keepdims=True) * gain
    assert y.dtype == dtype
    assert accuracy.relative_error([y.astype(float)], [n @ w2 + n]) < 2 * ml_dtypes.finfo(dtype).eps


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_a_cpu_with_nothing_to_gain_says_so(precision, tmp_path):
    options = {"precision": precision, "target": host_device().isa, "inputs": rows(1)[0]}
    with pytest.warns(UserWarning, match=f"nothing to gain from {precision}"):
        result = tuned(parse(NORMED, **NORMED_WEIGHTS), tmp_path, **options)
    assert {layer.precision for layer in result.layers} == {"float32"} and result.error < 1e-5


@pytest.mark.skipif("vnni" not in EXTENSIONS, reason="this CPU has no VNNI")
def test_a_file_needs_the_extensions_that_it_uses_and_no_others(tmp_path, monkeypatch):
    model, isa = parse(NORMED, **NORMED_WEIGHTS), host_device().isa
    (tmp_path / "wide").mkdir()
    wide, narrow = tuned(model, tmp_path / "wide"), tuned(model, tmp_path, precision="int8")
    assert (info(wide.path).target, info(narrow.path).target) == (isa, f"{isa}+vnni")
    monkeypatch.setattr(
        cpu, "processor", lambda: {"flags": " ".join(cpu.INSTRUCTION_SETS[isa].flags)}
    )
    crosstune.load(wide.path)
    with pytest.raises(crosstune.ArtifactError, match=r"lacks avx(512)?_vnni"):
        crosstune.load(narrow.path)
