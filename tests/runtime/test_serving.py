"""A model among threads and processes, in both versions of the artifact."""

import os
import pickle
import re
import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import crosstune
from crosstune.runtime import cpu
from crosstune.runtime.artifact import read_artifact
from tests.compiling import Built, parse

RELEASED = Path(__file__).parents[1] / "release" / "fixtures" / "model.ct"
X86 = pytest.mark.skipif(bool(cpu.missing_instructions("x86-64-v2")), reason="it is x86 code")
LAYERS = "(float[{0},512] x) => (float[{0},512] y) {{ a = MatMul(x, w)  y = MatMul(a, w) }}"
PRELUDE = """
import os, sys, threading, numpy as np, crosstune
def threads(): return len(os.listdir("/proc/self/task"))
def feed_of(model): return {x.name: np.ones(x.shape, x.dtype) for x in model.get_inputs()}
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return Built(parse(LAYERS.format(8), w=(512, 512)), tmp_path_factory.mktemp("model"))


@pytest.fixture(params=["version 2", pytest.param("version 1", marks=X86)])
def path(request, built):
    return RELEASED if request.param == "version 1" else built.path


def feeds_for(path, count):
    with read_artifact(path) as artifact:
        feed = artifact.sample_inputs()[0]
    return [
        {name: x * (n + 1) if x.dtype.kind == "f" else x for name, x in feed.items()}
        for n in range(count)
    ]


def script(text, *words):
    """In a process whose only threads are the models'."""
    env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-W", "ignore", "-c", PRELUDE + text, *words]
    subprocess.run(command, check=True, timeout=60, env=env)


@pytest.mark.parametrize(("streams", "threads"), [(1, None), (2, None), (3, 7), (4, 2)])
def test_calls_from_several_threads_do_not_mix(streams, threads, path):
    model, feeds = crosstune.load(path, streams=streams, threads=threads), feeds_for(path, 5)
    assert threads is None or model.threads == max(threads, streams)
    expected = [np.hstack([*map(np.ravel, model.run(None, feed))]) for feed in feeds]
    with ThreadPoolExecutor(5) as pool:
        results = pool.map(lambda x: np.hstack([*map(np.ravel, model.run(None, x))]), feeds * 100)
    assert all((a == b).all() for a, b in zip(results, expected * 100, strict=True))


def test_a_call_does_not_wait_for_one_on_another_stream(tmp_path):
    """The first call is stopped inside the library, by an input that faults until it is let go."""
    built = Built(parse(LAYERS.format(2), w=(512, 512)), tmp_path)
    (tmp_path / "gate.c").write_text("""
        #include <signal.h>
        #include <sys/mman.h>
        #include <unistd.h>
        volatile int entered, opened;
        static void *page;
        static void wait(int signal) {
          for (entered = 1; !opened;) usleep(1000);
          mprotect(page, 4096, PROT_READ);
        }
        void close_page(void *start) { signal(SIGSEGV, wait); mprotect(page = start, 4096, 0); }""")
    subprocess.run(["cc", "-shared", "-fPIC", "gate.c", "-o", "gate.so"], cwd=tmp_path, check=True)
    text = """
import ctypes, mmap, time
model, gate = crosstune.load(sys.argv[1], streams=2, threads=2), ctypes.CDLL(sys.argv[2])
x = np.frombuffer(mmap.mmap(-1, 4096), "f").reshape(2, 512)
gate.close_page(ctypes.c_void_p(x.ctypes.data))
(first := threading.Thread(target=model.run, args=(None, {"x": x}))).start()
while not ctypes.c_int.in_dll(gate, "entered").value:
    time.sleep(0.001)
model.run(None, feed_of(model))
assert first.is_alive()
ctypes.c_int.in_dll(gate, "opened").value = 1
"""
    script(text, built.path, tmp_path / "gate.so")


def test_a_child_has_all_its_threads_whatever_its_parent_was_doing(path):
    text = """
model = crosstune.load(sys.argv[1], threads=3)
feed, stop = feed_of(model), threading.Event()
expected = model.run(None, feed)[0]
def keep_busy():
    while not stop.is_set():
        model.run(None, feed)
for _ in range(3):
    threading.Thread(target=keep_busy, daemon=True).start()
def fork(generations):
    global model
    if not (child := os.fork()):
        is_right = (model.run(None, feed)[0] == expected).all() and threads() == 3
        is_right = is_right and (generations == 1 or fork(generations - 1))
        del model
        os._exit(int(not is_right))
    return os.waitpid(child, 0)[1] == 0
assert all(fork(2) for _ in range(15))
stop.set()
"""
    script(text, path)


def test_it_starts_no_more_threads_than_the_process_has_cores(path):
    text = """
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
model = crosstune.load(sys.argv[1])
model.run(None, feed_of(model))
assert model.threads == threads() == 1
model = crosstune.load(sys.argv[1], threads=2)
assert model.threads == threads() == 2
"""
    script(text, path)


def test_models_that_run_in_turn_share_threads_that_outlive_the_first(built, tmp_path):
    other = Built(parse(LAYERS.format(3), w=(512, 512)), tmp_path)
    text = """
first = crosstune.load(sys.argv[1], threads=2)
models = [crosstune.load(path, threads=2) for path in sys.argv[1:] * 4]
del first
for _ in range(2):
    for model, rows in zip(models, (8, 3) * 4):
        assert model.run(None, feed_of(model))[0].shape == (rows, 512) and threads() == 2
    del model, models
    assert threads() == 1
    models = [crosstune.load(path, threads=2) for path in sys.argv[1:] * 4]
    assert models[1].run(None, feed_of(models[1]))[0][2].any()
"""
    script(text, built.path, other.path)


def run_in_worker(model, feed):
    return model.threads, model.run(None, feed)[0]


def test_a_pickle_reopens_the_file_and_refuses_another(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, (feed,) = crosstune.load(shutil.copy(path, "m.ct"), threads=3), feeds_for(path, 1)
    monkeypatch.chdir("/")
    threads, output = run_in_worker(pickle.loads(pickled := pickle.dumps(model)), feed)
    assert threads == 3 and (output == model.run(None, feed)[0]).all() and len(pickled) < 1000
    Built(parse(LAYERS.format(2), w=(512, 512)), tmp_path).path.replace(tmp_path / "m.ct")
    with pytest.raises(crosstune.ArtifactError, match="changed since"):
        pickle.loads(pickled)


@X86
def test_a_loaded_model_does_not_change_with_its_file(tmp_path):
    """These files hold released runtimes. A forked child opens ONNX Runtime's parts anew."""
    text = """
from pathlib import Path
live = Path(sys.argv[1])
for path in map(Path, sys.argv[2:]):
    size = live.write_bytes(path.read_bytes())
    model, inputs = crosstune.load(live), path.with_suffix(".inputs.npz")
    feed = dict(np.load(inputs)) if inputs.exists() else feed_of(model)
    expected = model.run(None, feed)
    def is_right():
        return all(map(np.array_equal, model.run(None, feed), expected))
    for content in (bytes(size), b""):
        live.write_bytes(content)
        if not (child := os.fork()):
            os._exit(int(not is_right()))
        assert is_right() and os.waitpid(child, 0)[1] == 0, path
"""
    kinds = "int8", "language", "parts", "ranged", "targets"
    released = (RELEASED.parent / "artifact-2" / f"{kind}.ct" for kind in kinds)
    script(text, tmp_path / "live.ct", RELEASED, *released)


def test_forked_workers_share_the_weights_even_of_a_model_that_is_sent_to_them(tmp_path):
    text = "(float[1,2048] x) => (float[1,2048] y) { y = MatMul(x, w) }"
    built = Built(parse(text, w=(2048, 2048)), tmp_path)
    text = """
import multiprocessing, re
def private_bytes():
    sizes = re.findall(r"Private_\\w+: +(\\d+)", open("/proc/self/smaps_rollup").read())
    return 1024 * sum(map(int, sizes))
def work(model):
    return model.run(None, feed_of(model))[0], private_bytes()
model = crosstune.load(sys.argv[1], threads=1)
with multiprocessing.get_context("fork").Pool(1) as pool:
    before = pool.apply(private_bytes)
    output, after = pool.apply(work, [model])
assert (output == work(model)[0]).all() and after - before < os.path.getsize(sys.argv[1]) / 2
"""
    script(text, built.path)


def test_it_loads_on_a_python_that_was_built_against_an_old_glibc(built, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    expected = built.model.run(None, built.inputs)
    for model in (crosstune.load(built.path), crosstune.InferenceSession(built.path.read_bytes())):
        np.testing.assert_array_equal(model.run(None, built.inputs), expected)


def test_a_function_that_python_lacks_is_not_blamed_on_the_file(built, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(AttributeError, match="fdopen"):
        patch.delattr(os, "fdopen")
        crosstune.load(built.path)


@pytest.mark.parametrize("shared", [None, False, True])
def test_shared_weights_are_mapped_and_outlive_the_files_name(shared, built, tmp_path):
    path = shutil.copy(built.path, tmp_path / "mapped.ct")
    model = crosstune.load(path, shared=shared)
    mappings = re.findall(f" r--s .*{re.escape(str(path))}\n", Path("/proc/self/maps").read_text())
    assert len(mappings) == bool(shared)
    path.unlink()
    np.testing.assert_array_equal(*(x.run(None, built.inputs)[0] for x in (model, built.model)))


def test_weights_that_cannot_be_mapped_are_read_with_a_warning(path, tmp_path):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "new.ct", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    with pytest.warns(UserWarning, match="cannot be mapped"):
        model = crosstune.load(tmp_path / "new.ct", shared=True)
    (feed,) = feeds_for(path, 1)
    np.testing.assert_array_equal(model.run(None, feed)[0], crosstune.load(path).run(None, feed)[0])


@X86
def test_a_version_1_file_outlasts_its_pools_tickets():
    text = """
import ctypes
model = crosstune.load(sys.argv[1], threads=2)
expected, context = model.run(None, feed_of(model))[0], model.executor.engine._idle.get()
ticket = ctypes.c_uint32.from_address(context.pool.handle + 72)
assert ticket.value == context.steps > 0
ticket.value = context.steps = 2**31 + 1000
model.executor.engine._idle.put(context)
assert (model.run(None, feed_of(model))[0] == expected).all()
"""
    script(text, RELEASED)


def test_the_service_in_the_docs_runs(built, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "deployment.md").read_text()
    (code,) = re.findall(r"(?s)```python\n(.*?)```", page)
    (tmp_path / "service.py").write_text(code.replace("crosstune_runtime", "crosstune"))
    shown = subprocess.check_output(
        [sys.executable, tmp_path / "service.py", built.path], text=True
    )
    outputs = (built.model.run(None, {"x": np.full((8, 512), n, "f")})[0] for n in range(8))
    assert shown == f"{[int(y.argmax()) for y in outputs]}\n"
