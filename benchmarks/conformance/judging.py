"""What becomes of one case."""

import os
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import onnx

import crosstune
from benchmarks.conformance.cases import Case
from benchmarks.outputs import first_mismatch
from crosstune.check.accuracy import relative_error
from crosstune.compiler.backends import BACKENDS
from crosstune.compiler.builders import Builders
from crosstune.measure import compare
from crosstune.sites.local import LocalSite

# `near` misses the case's own tolerance, but is within the one that crosstune states. `inherited`
# was handed over to ONNX Runtime, which does not pass it by itself.
PASSED, NEAR, REFUSED, WRONG, CRASHED = "passed", "near", "refused", "wrong", "crashed"
INHERITED = "inherited"


class Verdict(NamedTuple):
    outcome: str
    cause: str = ""
    is_native: bool = False
    onnxruntime_passes: bool = False


def judge(case: Case, folder: Path) -> Verdict:
    peer = case.passes_in_onnxruntime
    verdict = _judge(case, folder)._replace(onnxruntime_passes=peer)
    is_theirs = verdict.outcome == WRONG and not (verdict.is_native or peer)
    return verdict._replace(outcome=INHERITED) if is_theirs else verdict


def _judge(case: Case, folder: Path) -> Verdict:
    path, artifact = folder / "m.onnx", folder / "m.ct"
    onnx.save(case.model, path)
    try:
        result = crosstune.tune(path, artifact, trials=0, inputs=case.feeds[0], threads=1)
        model, is_native = crosstune.load(artifact), result.native_share == 1
        for feed, (_, expected) in zip(case.feeds, case.data, strict=True):
            if not case.matches(actual := model.run(None, feed), expected):
                wrong = _outside_the_check(result, model, actual, expected) if is_native else "?"
                return Verdict(WRONG if wrong else NEAR, wrong or "", is_native)
    except crosstune.CrosstuneError as error:
        return Verdict(REFUSED, str(error).replace(f"{path}: ", "").replace(f"{folder}/", ""))
    except Exception:
        return Verdict(CRASHED, traceback.format_exc())
    return Verdict(PASSED, "", is_native)


def _outside_the_check(result, model, actual: list, expected: list) -> str | None:
    """A file in a half type is held to a bound on its error, and not element by element."""
    if result.max_error is None:
        return first_mismatch([x.name for x in model.get_outputs()], actual, expected, "ONNX")
    error = max(relative_error([a], [b]) for a, b in zip(actual, expected, strict=True))
    return f"its error is {error:.2g}" if error > result.max_error else None


class _BuildingHere(Builders):
    def __init__(self, device) -> None:
        self._compiler = BACKENDS[device.kind].compiler(device)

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

    def judge(self, case: Case) -> Verdict:
        with tempfile.TemporaryDirectory() as folder, hurried():
            os.environ["CROSSTUNE_HOME"] = folder
            return judge(case, Path(folder))
