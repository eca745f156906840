"""CUDA tensors in `run`. PoCL's memory is the host's, so a NumPy array stands in for one."""

import ctypes
import gc
import sys
import weakref
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest

import crosstune
from crosstune.runtime import cuda, dlpack
from crosstune.runtime.artifact import GRAPH, GRAPH_DATA
from crosstune.runtime.fallback_executor import without_fallback
from tests.compiling import Built, parse

LAYER = """(float[5,24] x, float[12] b) => (float[5,12] y, bool[5,12] z) {
    a = MatMul(x, w)  y = Add(a, b)  z = Less(a, b) }"""
LIBRARY = SimpleNamespace(stream=None)


def device_of(capsule):
    """DLPack puts it after the pointer to the data."""
    return (ctypes.c_int32 * 2).from_address(dlpack._capsule_pointer(capsule, b"dltensor") + 8)


class Tensor:
    """Of a library whose reads, like a GPU's, come after all that is on its stream."""

    __module__ = "some_library.tensors"

    def __init__(self, array, gpu=0):
        self.array, self.gpu, self.asked_on = array, gpu, None

    def __dlpack_device__(self):
        return 2, self.gpu

    def __dlpack__(self, *, stream=None):
        device_of(capsule := self.array.__dlpack__())[:], self.asked_on = (2, self.gpu), stream
        return capsule

    def read(self):
        cuda.open_gpu().queue().finish()
        return self.array.copy()


def from_dlpack(exported):
    assert exported.__dlpack_device__() == (2, 0)
    capsule = exported.__dlpack__(stream=LIBRARY.stream, max_version=(1, 0))
    assert device_of(capsule)[:] == [2, 0]
    device_of(capsule)[0] = 1
    return Tensor(np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule)))


@pytest.fixture(autouse=True)
def library(emulated, monkeypatch):
    monkeypatch.setitem(sys.modules, "some_library", SimpleNamespace(from_dlpack=from_dlpack))
    monkeypatch.setattr(LIBRARY, "stream", 77)
    yield
    cuda.open_gpu().waiting.clear()


@pytest.fixture
def built(tmp_path):
    return Built(parse(LAYER, w=(24, 12)), tmp_path, target="cuda")


def tensors(arrays):
    return {name: Tensor(array) for name, array in arrays.items()}


@pytest.mark.parametrize(("stream", "used"), [(77, 77), (None, 1)])
def test_tensors_give_tensors_on_the_callers_stream_without_waiting(built, stream, used):
    LIBRARY.stream, feed = stream, tensors(built.inputs)
    expected, outputs = built.model.run(None, built.inputs), built.model.run(None, feed)
    assert {stream for _, stream in cuda.open_gpu().waiting} == {used}
    assert [x.asked_on for x in feed.values()] == [used] * 2
    for ours, theirs in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(ours.read(), theirs, strict=True)


def test_arrays_may_stand_among_tensors_and_be_changed_at_once(built):
    (expected,), bias = built.model.run(["y"], built.inputs), built.inputs["b"].copy()
    (y,) = built.model.run(["y"], {"x": Tensor(built.inputs["x"]), "b": bias})
    bias[:] = 0
    np.testing.assert_array_equal(y.read(), expected)


def test_a_model_that_falls_back_on_onnxruntime_still_takes_tensors(built):
    with zipfile.ZipFile(built.path, "a") as archive:
        archive.write(built.source.path, GRAPH)
        archive.writestr(GRAPH_DATA, b"")
    model = crosstune.load(built.path)
    assert without_fallback(model) is not model
    (expected,), (y,) = model.run(["y"], built.inputs), model.run(["y"], tensors(built.inputs))
    np.testing.assert_allclose(y.read(), expected, atol=1e-5)


def test_an_input_that_the_caller_drops_lives_until_it_has_been_copied(built):
    (expected,), feed = built.model.run(["y"], built.inputs), tensors(built.inputs)
    feed["x"] = Tensor(built.inputs["x"].copy())
    memory = weakref.ref(feed["x"].array)
    (y,) = built.model.run(["y"], feed)
    del feed
    assert memory() is not None
    np.testing.assert_array_equal(y.read(), expected)
    assert memory() is None


def test_a_run_on_arrays_comes_after_those_that_are_under_way(built):
    (y,) = built.model.run(["y"], tensors(built.inputs))
    built.model.run(None, {name: 2 * x for name, x in built.inputs.items()})
    assert not cuda.open_gpu().waiting
    np.testing.assert_array_equal(y.array, built.model.run(["y"], built.inputs)[0])


def test_an_outputs_memory_is_reused_only_once_it_is_free_and_only_on_its_stream(built):
    def address():
        (y,) = built.model.run(["y"], tensors(built.inputs))
        y.read()
        return y, y.array.ctypes.data

    (kept, first), (_, second) = address(), address()
    expected = kept.read()
    del _
    LIBRARY.stream = 78
    assert address()[1] not in (first, second)
    LIBRARY.stream = 77
    assert address()[1] == second != first
    del built.model
    gc.collect()
    np.testing.assert_array_equal(kept.read(), expected)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (Tensor(np.zeros((24, 5), np.float32).T), "'x' is not contiguous"),
        (Tensor(np.zeros((5, 24), np.float16)), "'x' is float16. Convert it to float32"),
        (Tensor(np.zeros((4, 24), np.float32)), r"'x' has shape \(4, 24\)"),
        (Tensor(np.zeros((5, 24), np.float32), gpu=1), "'x' is on GPU 1"),
        (Tensor(np.broadcast_to(np.float32(0), (5, 24))), "'x' cannot be shared through DLPack"),
        ([1.0], "'x' is a list. Pass a NumPy array, or a CUDA tensor"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_before_anything_runs(built, x, message):
    with pytest.raises(crosstune.UsageError, match=message):
        built.model.run(None, tensors(built.inputs) | {"x": x})
    assert not cuda.open_gpu().waiting


def test_a_bad_index_is_refused_by_its_own_call(tmp_path):
    text = "(int64[2] at) => (float[2,8] y) { y = Gather(table, at) }"
    model = Built(parse(text, table=np.eye(3, 8, dtype="f")), tmp_path, target="cuda").model
    with pytest.raises(crosstune.UsageError, match="'at' is out of range"):
        model.run(None, {"at": Tensor(np.array([0, 3]))})
    assert model.run(None, {"at": Tensor(np.array([2, 0]))})[0].read().argmax(1).tolist() == [2, 0]


def test_a_cpus_model_refuses_tensors(tmp_path):
    built = Built(parse(LAYER, w=(24, 12)), tmp_path)
    with pytest.raises(crosstune.UsageError, match=r"is a Tensor. Pass a NumPy array\.$"):
        built.model.run(None, tensors(built.inputs))
