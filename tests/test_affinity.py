"""Under OMP_PROC_BIND, importing torch pins the importing thread to one core."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.compiling import Built, parse
from tests.needs import require

# It loads torch's OpenMP library, which is all that `import torch` has to do with this.
PRELUDE = """
import ctypes, os, sys, numpy as np, crosstune
cores = os.sched_getaffinity(0)
def import_torch():
    ctypes.CDLL(sys.argv[1])
    assert os.sched_getaffinity(0) < cores
def runs_on_all_cores(model):
    model.run(None, {"x": np.ones((8, 64), "f")})
    threads = os.listdir("/proc/self/task")
    return len(threads) > 1 and all(os.sched_getaffinity(int(x)) == cores for x in threads)
"""
CASES = {
    "counting": """
from crosstune.runtime.cpu import usable_cores
before = usable_cores()
import_torch()
assert usable_cores() == before
os.sched_setaffinity(0, [min(cores)])  # This is the user's own wish.
assert usable_cores() == 1
""",
    "loading": """
import_torch()
assert runs_on_all_cores(crosstune.load(sys.argv[2], threads=2))
""",
    "forking": """
model = crosstune.load(sys.argv[2], threads=2)
import_torch()
if not (child := os.fork()):
    os._exit(int(not runs_on_all_cores(model)))
assert os.waitpid(child, 0)[1] == 0
""",
    "starting a worker": """
from crosstune.worker import Worker
import_torch()
worker = Worker(dict)
assert os.sched_getaffinity(worker.process.pid) == cores
worker.close()
""",
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    model = parse("(float[8,64] x) => (float[8,64] y) { y = MatMul(x, w) }", w=(64, 64))
    return Built(model, tmp_path_factory.mktemp("model")).path


@pytest.mark.parametrize("case", CASES)
def test_openmp_takes_no_cores_from_us(case, path):
    torch = Path(importlib.util.find_spec("torch").origin).parent
    openmp = next(torch.parent.glob("torch*/**/libgomp*.so*"), None)
    require(openmp and len(os.sched_getaffinity(0)) > 1, "two cores and torch's OpenMP")
    env = os.environ | {"OMP_PROC_BIND": "true", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", PRELUDE + CASES[case], openmp, path]
    subprocess.run(command, env=env, check=True, timeout=120)
