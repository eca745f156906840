"""One program, on ONNX Runtime's session and on ours."""

import pickle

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
    meta = session.get_modelmeta()
    seen = {name: getattr(meta, name) for name in dir(onnxruntime.ModelMetadata) if name[0] != "_"}
    seen["ends"] = [(x.name, x.type, x.shape) for x in session.get_inputs() + session.get_outputs()]
    seen["rest"] = session.get_providers(), session.get_provider_options()
    seen["more"] = session.get_overridable_initializers()
    seen["threads"] = session.get_session_options().intra_op_num_threads
    lists = {"ids": [[1, 8, 0]], "x": [[[0.5, 1] * 4] * 3], "keep": [True, False]}
    arrays = {"ids": np.arange(5)[None], "x": np.ones((1, 5, 8), "f"), "keep": np.ones(2, bool)}
    outputs = session.run(None, lists) + session.run([], arrays, None)
    outputs += session.run(
        output_names=["drop", "y"], input_feed=arrays, run_options=onnxruntime.RunOptions()
    )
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
    assert session._model.threads == 3


def test_a_file_that_is_not_tuned_gets_the_remedy(folder):
    with pytest.raises(crosstune.UsageError, match="Run `crosstune tune"):
        OURS(folder / "m.onnx")
    with pytest.raises(crosstune.ArtifactError, match="make it with `crosstune tune`"):
        OURS((folder / "m.onnx").read_bytes())
