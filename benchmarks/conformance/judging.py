"""What becomes of one case."""

import os
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import onnx

import crosstune
from benchmarks.conformance.cases import Case
from benchmarks.outputs import first_mismatch
from crosstune.arrays import read_arrays, write_arrays
from crosstune.commands import run
from crosstune.compiler.builders import Builders
from crosstune.compiler.objects import CpuCompiler
from crosstune.measure import compare
from crosstune.sites.local import LocalSite

# `near` misses the case's own tolerance, but is within the one that crosstune states.
PASSED, NEAR, REFUSED, WRONG, CRASHED = "passed", "near", "refused", "wrong", "crashed"


def judge(case: Case, folder: Path) -> tuple[str, str]:
    """The outcome, and its cause."""
    path, artifact, given, made = (folder / x for x in ("m.onnx", "m.ct", "in.npz", "out.npz"))
    onnx.save(case.model, path)
    names = [value.name for value in case.model.graph.input]
    feeds = [dict(zip(names, inputs, strict=True)) for inputs, _ in case.data]
    numeric = all(isinstance(x, np.ndarray) and x.dtype.kind in "biuf" for x in feeds[0].values())
    try:
        crosstune.tune(path, artifact, trials=0, inputs=feeds[0] if numeric else None, threads=1)
        for feed, (_, expected) in zip(feeds, case.data, strict=True):
            with given.open("wb") as file:
                write_arrays(file, feed)
            outputs = run.run(artifact, given, str(made), None)
            actual = [read_arrays(made)[name] for name in outputs]
            if not case.matches(actual, expected):
                wrong = first_mismatch(outputs, actual, expected, "the standard")
                return (WRONG, wrong) if wrong else (NEAR, "")
    except crosstune.CrosstuneError as error:
        return REFUSED, str(error).replace(f"{path}: ", "").replace(f"{folder}/", "")
    except Exception:
        return CRASHED, traceback.format_exc()
    return PASSED, ""


class _BuildingHere(Builders):
    def __init__(self, device) -> None:
        self._compiler = CpuCompiler(device)

    def build(self, programs, stop):
        return ((program, self._compiler.build(*program)) for program in programs)

    def close(self) -> None:
        pass


@contextmanager
def hurried() -> Iterator[None]:
    """Spares each case the seconds that workers take to start, and that the last timing takes."""
    with (
        mock.patch.object(LocalSite, "builders", lambda site, device: _BuildingHere(device)),
        mock.patch.multiple(compare, _PAUSE_S=0, _BURST_S=0),
    ):
        yield


class Judge:
    """A worker's service, so that a case that kills its process is an outcome like any other."""

    def __init__(self) -> None:
        del sys.modules["torch"]  # Workers bar it, and the knowledge base needs it.

    def judge(self, case: Case) -> tuple[str, str]:
        with tempfile.TemporaryDirectory() as folder, hurried():
            os.environ["CROSSTUNE_HOME"] = folder
            return judge(case, Path(folder))
