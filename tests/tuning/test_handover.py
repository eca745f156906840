"""Models that are shared with ONNX Runtime, from `tune` to every command."""

import json
import os
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest
from typer.testing import CliRunner

import crosstune
from benchmarks.conformance.judging import hurried
from crosstune.cli.main import app
from crosstune.commands import bench, profile
from crosstune.measure.compare import Comparison
from crosstune.partition import pieces, races
from crosstune.partition.checking import difference
from crosstune.runtime.cpu_engine import CpuEngine
from crosstune.runtime.fallback_executor import without_fallback
from crosstune.tuning import driver, graph_search, parts
from tests.compiling import parse

# Dense layers, then as many of their rows as the data picks, and dense layers on those.
PICKING = """(float[600,256] x) => (float[n,256] y, int64[n] kept) {
    a = MatMul(x, first)  b = Tanh(a)  c = MatMul(b, second)
    lead = Gather<axis=1>(x, zero)  is_kept = Greater(lead, none)  found = NonZero(is_kept)
    kept = Squeeze(found, zeros)  rows = Gather(c, kept)
    d = MatMul(rows, third)  e = Tanh(d)  y = MatMul(e, fourth) }"""
WEIGHTS = dict.fromkeys(("first", "second", "third", "fourth"), (256, 256))
WEIGHTS |= {"zero": np.int64(0), "zeros": np.array([0]), "none": np.float32(0)}
NOISY = """(float[500,256] x) => (float[500,256] y) {
    noise = RandomNormalLike(x)  a = Add(x, noise)  y = MatMul(a, w) }"""


def saved(folder, text, domain=None, opset=17, **weights):
    model = parse(text, opset, **weights)
    if domain:
        model.opset_import.add(domain=domain, version=1)
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def change_native_outputs(monkeypatch, change):
    run = CpuEngine.run

    def changed(engine, variant, inputs, outputs):
        run(engine, variant, inputs, outputs)
        for output in outputs:
            output[...] = change(output)

    monkeypatch.setattr(CpuEngine, "run", changed)


def races_end(monkeypatch, module, **latencies_s):
    rounds_s = {name: [latency_s] * 3 for name, latency_s in latencies_s.items()}
    monkeypatch.setattr(module, "compare", lambda *_, **__: Comparison(rounds_s))


def tuned(path, **options):
    with hurried():
        return crosstune.tune(path, path.with_suffix(".ct"), trials=0, threads=2, **options)


def assert_as_onnxruntime(path, feed, model=None):
    session = onnxruntime.InferenceSession(path)
    actual = (model or crosstune.load(path.with_suffix(".ct"))).run(None, feed)
    expected = session.run(None, feed)
    for spec, ours, theirs in zip(session.get_outputs(), actual, expected, strict=True):
        assert difference(spec.name, ours, theirs) is None


def rows_kept(count):
    x = np.random.default_rng(count).standard_normal((600, 256), "f") / 8
    x[:, 0] = np.where(np.arange(600) < count, 1, -1)
    return {"x": x}


@pytest.fixture(scope="module")
def picking(tmp_path_factory):
    folder = tmp_path_factory.mktemp("picking")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CROSSTUNE_HOME", str(folder))
        races_end(patch, races, **{"with": 1, "without": 2})
        path = saved(folder, PICKING, **WEIGHTS)
        return path, tuned(path)


def test_a_native_part_follows_one_whose_size_the_data_decides(picking, monkeypatch):
    path, result = picking
    (group,) = result.handed_over
    assert (group.operators, group.nodes) == ({"NonZero": 1}, ("found",))
    assert result.checked and result.native_share == pytest.approx(1 - group.share)
    model, native, run = crosstune.load(result.path), [], CpuEngine.run
    monkeypatch.setattr(CpuEngine, "run", lambda *x: [run(*x), native.append(1)])
    # The second native part was not built for no rows, or for so few.
    for count, native_runs in ((300, 2), (411, 2), (0, 1), (1, 1)):
        native.clear()
        assert_as_onnxruntime(path, rows_kept(count), model)
        assert len(native) == native_runs


def test_bad_inputs_are_refused_as_by_any_model(picking):
    model, x = crosstune.load(picking[1].path), rows_kept(5)["x"]
    for feed, message in (
        ({"x": x[:7]}, r"has shape \(7, 256\), but the model takes x \[600, 256\]"),
        ({"x": x.astype(float)}, "Convert it to float32"),
        ({"z": x}, "takes the inputs"),
    ):
        with pytest.raises(crosstune.UsageError, match=message):
            model.run(None, feed)


def test_it_can_be_pickled_forked_and_used_as_a_session(picking):
    path, result = picking
    model = pickle.loads(pickle.dumps(crosstune.load(result.path, streams=2, shared=False)))
    assert_as_onnxruntime(path, feed := rows_kept(250), model)
    (kept,) = model.run(["kept"], feed)
    if not (child := os.fork()):
        os._exit(int(not np.array_equal(model.run(["kept"], feed)[0], kept)))
    assert os.waitpid(child, 0)[1] == 0
    session = crosstune.InferenceSession(result.path)
    assert [(x.type, x.shape) for x in session.get_outputs()][1] == ("tensor(int64)", ["n"])
    assert_as_onnxruntime(path, feed, session)


def test_the_commands_say_what_was_handed_over(picking, tmp_path, monkeypatch):
    monkeypatch.setattr(profile, "_SECONDS", 0.05)
    monkeypatch.setattr(bench, "_ROUNDS", 1)
    (path, result), said = picking, "1 NonZero: its shape depends on the data"

    def command(name, *words):
        words = [name, str(result.path), *map(str, words)]
        return CliRunner().invoke(app, words, catch_exceptions=False).stdout

    assert said in command("info") and "needs onnxruntime" in command("info")
    assert json.loads(command("info", "--json"))["native_share"] == result.native_share
    assert said in (shown := command("profile")) and "matmul 600x256" in shown
    command("report", "-o", tmp_path / "report.html")
    assert "its shape depends on the data" in (tmp_path / "report.html").read_text()
    assert "match those of ONNX Runtime" in command("bench", "--against", path)
    other = saved(tmp_path, PICKING, **WEIGHTS | {"fourth": np.eye(256, dtype="f")})
    with pytest.raises(crosstune.MismatchError, match="output 'y' differs"):
        command("bench", "--against", other)
    with pytest.raises(crosstune.UsageError, match="a C library cannot hold"):
        command("export", tmp_path / "exported")


def test_loading_it_without_onnxruntime_says_what_to_install(picking):
    script = "import sys, crosstune; sys.modules['onnxruntime'] = None; crosstune.load(sys.argv[1])"
    done = subprocess.run([sys.executable, "-c", script, picking[1].path], capture_output=True)
    assert b"ArtifactError" in done.stderr and b"pip install onnxruntime" in done.stderr


def test_a_damaged_graph_is_noticed(picking, tmp_path):
    content = picking[1].path.read_bytes()
    with zipfile.ZipFile(picking[1].path) as archive:
        graph = archive.read("parts/1/graph.onnx")
    (tmp_path / "bad.ct").write_bytes(content.replace(graph, graph.replace(b"found", b"fiund")))
    with pytest.raises(crosstune.ArtifactError, match="not as it was written"):
        crosstune.load(tmp_path / "bad.ct")


def test_native_refuses_it(picking):
    with pytest.raises(crosstune.ModelError, match=r"depend on its input's values \(NonZero\)"):
        crosstune.tune(picking[0], picking[0].with_name("refused.ct"), native=True)


def test_a_piece_that_is_slower_is_handed_over_too(tmp_path, monkeypatch):
    races_end(monkeypatch, races, **{"with": 2, "without": 1})
    result = tuned(saved(tmp_path, NOISY, w=(256, 256)))
    assert result.native_share == 0 and result.kernels == 0
    assert {x.reason for x in result.handed_over} == {
        graph_search.SLOWER,
        "it draws random numbers",
    }
    monkeypatch.setattr(parts, "run_unit", None)  # The store has that, so no piece is built.
    assert tuned(tmp_path / "model.onnx").native_share == 0


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_piece_after_random_numbers_is_checked_on_what_reaches_it(
    is_wrong, tmp_path, monkeypatch, recwarn
):
    races_end(monkeypatch, races, **{"with": 1, "without": 2})
    if is_wrong:
        change_native_outputs(monkeypatch, lambda y: 1.01 * y)
    result = tuned(saved(tmp_path, NOISY, w=np.eye(256, dtype="f")))
    assert (result.native_share == 0) == is_wrong
    assert any("A native piece is handed over" in str(x.message) for x in recwarn) == is_wrong
    (y,) = crosstune.load(result.path).run(None, {"x": np.full((500, 256), 5, "f")})
    assert (y.mean(), y.std()) == pytest.approx((5, 1), abs=0.02)


def test_a_scan_is_told_the_ranks_that_the_whole_graph_gives(tmp_path, monkeypatch):
    races_end(monkeypatch, races, **{"with": 1, "without": 2})
    monkeypatch.setattr(pieces, "_LEAST_SHARE", 0)  # On a busy machine the Scan dwarfs the product.
    text = """(float[400,256] x, float[256] start) => (float[256] y, float[400,256] sums) {
        rows = MatMul(x, w)  first = Neg(start)  y, sums = Scan(first, rows) <num_scan_inputs=1,
        body = b (sum, row) => (more, shown) { more = Add(sum, row)  shown = Identity(more) }> }"""
    result = tuned(path := saved(tmp_path, text, w=(256, 256)))
    assert [group.operators for group in result.handed_over] == [{"Scan": 1}]
    assert_as_onnxruntime(path, {"x": rows_kept(9)["x"][:400], "start": np.ones(256, "f")})


def test_half_floats_cross_as_they_are(tmp_path, monkeypatch):
    races_end(monkeypatch, races, **{"with": 1, "without": 2})
    text = """(float16[400,256] x) => (float16[400,256] y) {
        a = MatMul(x, w)  y = RandomUniformLike(a) }"""
    feed = {"x": rows_kept(9)["x"][:400].astype("e")}
    result = tuned(saved(tmp_path, text, w=np.eye(256, dtype="e")), inputs=feed)
    assert [group.operators for group in result.handed_over] == [{"RandomUniformLike": 1}]
    assert result.error < result.max_error


@pytest.mark.filterwarnings("ignore:.*no dot product")
def test_a_native_part_is_quantised(tmp_path, monkeypatch):
    races_end(monkeypatch, races, **{"with": 1, "without": 2})
    result = tuned(saved(tmp_path, NOISY, w=(256, 256)), precision="int8")
    assert result.native_share and (result.error, result.max_error) == (None, 0.1)
    assert (result.precision, result.error_inputs) == ("int8", "generated")


def test_the_float_piece_of_a_quantised_file_is_not_quantised(tmp_path, monkeypatch):
    races_end(monkeypatch, races, **{"with": 1, "without": 2})
    text = """(float[500,256] x) => (uint8[500,256] y) { a = MatMul(x, w)
        b = RandomUniformLike(a)  y = QuantizeLinear(b, scale) }"""
    result = tuned(saved(tmp_path, text, w=(256, 256), scale=np.float32(0.1)), precision="int8")
    assert [layer.precision for layer in result.layers] == ["float32"]


X = np.arange(6, dtype="f").reshape(2, 3) - 2
OF_ANY_TYPE = {
    "a loop": (
        """(float[2,3] x, int64 n) => (float[2,3] y) { y = Loop(n, , x) <body =
            b (int64 i, bool on, float[2,3] sum) => (bool go, float[2,3] more) {
                go = Identity(on)  more = Add(sum, x) }> }""",
        {"x": X, "n": np.array(7)},
    ),
    "strings": (
        "(string[2] a, string[2] b) => (string[2] y) { y = StringConcat(a, b) }",
        {"a": np.array(["x", "é"], object), "b": np.array(["1", "2"], object)},
    ),
    "sequences": (
        "(seq(float[2,3]) s, float[2,3] x) => (seq(float[2,3]) y) { y = SequenceInsert(s, x) }",
        {"s": [X, 2 * X, -X], "x": X},
    ),
    "maps": (
        """(float[2,3] x) => (seq(map(int64, float)) y) {
            y = ai.onnx.ml.ZipMap<classlabels_int64s=[4, 5, 6]>(x) }""",
        {"x": X},
    ),
    "float64": ("(double[2,3] x) => (double[2,3] y) { y = Exp(x) }", {"x": X.astype(float)}),
    "a shape as an input": (
        "(float[2,3] x, int64[1] k) => (float[2,n] y, int64[2,n] at) { y, at = TopK(x, k) }",
        {"x": X, "k": np.array([2])},
    ),
    "an input and a constant as outputs": (
        "(float[2,3] x) => (int64[2,n] y, float[2,3] x, float c) { y = NonZero(x)  "
        "c = Constant<value=float {3}>() }",
        {"x": X},
    ),
}


@pytest.mark.parametrize("name", OF_ANY_TYPE)
def test_whatever_onnxruntime_runs_is_taken(name, tmp_path):
    text, feed = OF_ANY_TYPE[name]
    result = tuned(path := saved(tmp_path, text, "ai.onnx.ml", 20))
    assert result.native_share == 0
    assert_as_onnxruntime(path, feed)


def test_a_list_of_shapes_and_a_default_are_kept(tmp_path):
    text = "(float[n,3] x, float[1] bar) => (int64[2,m] y) { a = Greater(x, bar)  y = NonZero(a) }"
    path = saved(tmp_path, text, bar=np.float32([0.5]))
    tuned(path, shapes=[{"x": (2, 3)}, {"x": (4, 3)}])
    for feed in ({"x": X}, {"x": np.tile(X, (2, 1)), "bar": np.float32([-1.5])}):
        assert_as_onnxruntime(path, feed)


def test_the_users_inputs_are_not_stored(tmp_path):
    path = saved(tmp_path, "(string[1] a) => (string[1] y) { y = StringConcat(a, a) }", opset=20)
    result = tuned(path, inputs={"a": np.array(["a secret"], object)})
    assert b"secret" not in result.path.read_bytes()
    assert profile.profile(result.path).native_share == 0


def test_when_nothing_is_gained_it_says_so(tmp_path):
    path = saved(tmp_path, "(float[2,3] x) => (int64[2,n] y) { y = NonZero(x) }")
    words = ["tune", str(path), "-o", str(tmp_path / "out.ct"), "--json"]
    with hurried():
        done = CliRunner().invoke(app, words, catch_exceptions=False)
    assert "Nothing is gained" in done.stderr and json.loads(done.stdout)["native_share"] == 0


def test_what_onnxruntime_cannot_run_is_refused(tmp_path):
    path = saved(tmp_path, "(float[2] x) => (float[2] y) { y = org.example.Op(x) }", "org.example")
    with pytest.raises(crosstune.ModelError, match=r"org\.example\.Op.*cannot run it either"):
        tuned(path)
    assert not path.with_suffix(".ct").exists()


@pytest.mark.parametrize("ours_s", [0.01, 0.02])
def test_a_whole_native_model_that_loses_twice_runs_in_onnxruntime(ours_s, tmp_path, monkeypatch):
    races_end(monkeypatch, driver, ours=0.02, theirs=0.01)
    races_end(monkeypatch, graph_search, ours=ours_s, theirs=0.01)
    path = saved(tmp_path, "(float[2,3] x) => (float[2,4] y) { y = MatMul(x, w) }", w=(3, 4))
    result = tuned(path)
    model = crosstune.load(result.path)
    assert result.native_share == (without_fallback(model) is model) == (ours_s == 0.01)
    assert_as_onnxruntime(path, {"x": X}, model)
    CliRunner().invoke(app, ["export", str(result.path), str(tmp_path)], catch_exceptions=False)
    assert (tmp_path / "libmodel.so").exists()
    races_end(monkeypatch, graph_search, ours=0.01, theirs=0.01)
    assert tuned(path).native_share == result.native_share  # A win is kept, with no second race.
