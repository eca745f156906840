"""One program, on ONNX Runtime's session and on ours."""

import inspect
import pickle
import queue
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import crosstune
from tests.compiling import parse

pytestmark = pytest.mark.usefixtures("without_workers")

TEXT = """(int64[1,length] ids, float[1,length,8] x, bool[2] keep)
    => (float[1,length,4] y, bool[2] drop) {
    rows = Gather(table, ids)  both = Add(rows, x)  y = MatMul(both, w)  drop = Not(keep) }"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("session"), parse(TEXT, table=(9, 8), w=(8, 4))
    model.producer_name, model.domain, model.doc_string = "a maker", "a.domain", "Ünïcode"
    model.graph.doc_string = "a graph"
    onnx.helper.set_model_props(model, {"labels": '["cat", "dog"]', "stride": "32"})
    onnx.save(model, folder / "m.onnx")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CROSSTUNE_HOME", str(folder / "home"))
        shapes = [{"ids": (1, 3)}, {"ids": (1, 5)}]
        crosstune.tune(folder / "m.onnx", folder / "m.ct", trials=0, shapes=shapes)
    return folder


def program(open_session, model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 3
    session = open_session(model, sess_options=options, providers=["CPUExecutionProvider"])
    session.disable_fallback()
    session.enable_fallback()
    session.set_providers(["CPUExecutionProvider"])
    session.set_tuning_results(session.get_tuning_results())
    meta = session.get_modelmeta()
    seen = {name: getattr(meta, name) for name in dir(onnxruntime.ModelMetadata) if name[0] != "_"}
    seen["ends"] = [(x.name, x.type, x.shape) for x in session.get_inputs() + session.get_outputs()]
    seen["rest"] = session.get_providers(), session.get_provider_options()
    seen["more"] = session.get_overridable_initializers()
    seen["threads"] = session.get_session_options().intra_op_num_threads
    defaults = open_session(model, disabled_optimizers=["ConstantFolding"]).get_session_options()
    seen["defaults"] = type(defaults), defaults.intra_op_num_threads, defaults.execution_mode
    seen["profile"] = session.end_profiling(), session.get_profiling_start_time_ns()
    lists = {"ids": [[1, 8, 0]], "x": [[[0.5, 1] * 4] * 3], "keep": [True, False]}
    arrays = {"ids": np.arange(5)[None], "x": np.ones((1, 5, 8), "f"), "keep": np.ones(2, bool)}
    outputs = session.run(None, lists) + session.run([], arrays, None)
    outputs += session.run(
        output_names=["drop", "y"], input_feed=arrays, run_options=onnxruntime.RunOptions()
    )
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in arrays.items()}
    outputs += session.run(None, values)
    outputs += [x.numpy() for x in session.run_with_ort_values(["y"], values)]
    answers = queue.SimpleQueue()
    for feed in (arrays, bad := arrays | {"ids": np.full((1, 5), 9)}):
        session.run_async(["y"], feed, lambda *answer: answers.put(answer), "mine")
        results, user_data, error = answers.get(timeout=60)
        assert user_data == "mine" and bool(error) == (feed is bad)
        outputs += results
    stopped = onnxruntime.RunOptions()
    stopped.terminate = True
    for arguments in (
        (None, lists, stopped),
        (["nothing"], lists),
        (None, lists | {"ids": [[1, 9, 0]]}),
        (None, lists | {"ids": [[1, 2], [3]]}),
        (None, arrays | {"x": np.ones((1, 5, 8))}),
        (None, {"ids": lists["ids"]}),
    ):
        with pytest.raises(crosstune.UsageError if open_session is OURS else Exception):
            session.run(*arguments)
    return seen, outputs


OURS = crosstune.InferenceSession


@pytest.mark.parametrize("form", [str, lambda path: path, lambda path: path.read_bytes()])
def test_a_program_sees_the_same_on_both(form, folder):
    expected, theirs = program(onnxruntime.InferenceSession, form(folder / "m.onnx"))
    seen, ours = program(OURS, form(folder / "m.ct"))
    assert seen == expected and ("ids", "tensor(int64)", [1, "length"]) in seen["ends"]
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-6, strict=True)


def test_it_takes_its_threads_from_the_options_and_can_be_pickled(folder):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 3
    session = pickle.loads(pickle.dumps(OURS(folder / "m.ct", options)))
    assert session._model.threads == session.get_session_options().intra_op_num_threads == 3
    with pytest.raises(crosstune.UsageError, match="from bytes cannot be pickled"):
        pickle.dumps(OURS((folder / "m.ct").read_bytes()))


def test_it_has_options_without_onnx_runtime(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "crosstune.runtime.without_telemetry", None)
    assert OURS(folder / "m.ct", threads=2).get_session_options().intra_op_num_threads == 2


def test_each_of_onnx_runtimes_methods_has_the_same_arguments_or_names_the_remedy(folder):
    def arguments(method):
        parameters = inspect.signature(method).parameters.values()
        return [(x.name, x.kind, x.default) for x in parameters]

    ours, theirs = OURS(folder / "m.ct"), onnxruntime.InferenceSession(folder / "m.onnx")
    for name in (name for name in dir(theirs) if not name.startswith("_")):
        if hasattr(ours, name):
            assert arguments(getattr(ours, name)) == arguments(getattr(theirs, name))
        else:
            with pytest.raises(AttributeError, match=f"{name}'. Call `run`"):
                getattr(ours, name)


def test_a_mistyped_keyword_is_refused(folder):
    with pytest.raises(TypeError, match="'stream'"):
        OURS(folder / "m.ct", stream=2)


def test_a_file_that_is_not_tuned_gets_the_remedy(folder):
    with pytest.raises(crosstune.UsageError, match="Run `crosstune tune"):
        OURS(folder / "m.onnx")
    with pytest.raises(crosstune.ArtifactError, match="make it with `crosstune tune`"):
        OURS((folder / "m.onnx").read_bytes())
