"""Checks a loaded model in parts against the model that it is said to come from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from crosstune.arrays import Array
from crosstune.check import accuracy, comparison, reference
from crosstune.check.cases import GIVEN, Case, Cases
from crosstune.check.checker import TensorChecker, runner_of
from crosstune.check.reference import Expected
from crosstune.dtypes import NUMERIC
from crosstune.errors import MismatchError
from crosstune.files import scratch_folder
from crosstune.frontend.skeleton import read_skeleton
from crosstune.frontend.source import Source, TensorSpec
from crosstune.frontend.support import draws_random_numbers, precision_of
from crosstune.partition.graph_files import WholeGraph
from crosstune.runtime.manifest import accuracy_of
from crosstune.runtime.model import Model
from crosstune.runtime.parts_executor import pipeline_of


def judge_parts(model: Model, source: Source, feed: Mapping[str, Any], threads: int) -> None:
    """Checks each part on the values that reach it. Raises MismatchError."""
    whole, values = WholeGraph(source), pipeline_of(model).run(feed)
    for part in pipeline_of(model).parts:
        own = {name: values[name] for name in part.inputs}
        types = {name: _type_of(x) for name, x in own.items() if name not in feed}
        with scratch_folder() as folder:
            known = whole.makers.keys() | source.output_names
            file = whole.write(folder, part.outputs, types) if known >= {*part.outputs} else None
            if not file or {*file.inputs} != {*own}:
                raise MismatchError("its graph is another one")
            graph = read_skeleton(file.path, source.name).graph
            if part.native:
                specs = tuple(TensorSpec(name, x.shape, x.dtype.name) for name, x in own.items())
                cut = Source(source.name, file.path, specs, (*part.outputs,), precision_of(graph))
                bound = accuracy_of(part.native.manifest).max_error
                TensorChecker(cut, [own], bound, threads).judge(runner_of(part.native))
            elif not draws_random_numbers(graph.node):
                expected = file.runner(threads, is_alone=False)(own)
                for name, theirs in zip(part.outputs, expected, strict=True):
                    if wrong := difference(name, values[name], theirs):
                        raise MismatchError(wrong)


def whole_error(
    model: Model,
    source: Source,
    feeds: Sequence[Mapping[str, Any]],
    threads: int,
    max_error: float,
) -> float | None:
    """Returns the worst output's relative error, unless the model draws random numbers."""
    if draws_random_numbers(WholeGraph(source).nodes):
        return None
    run = reference.Reference(source, threads)
    cases = [
        Case(GIVEN, feed, Expected(list(map(as_array, found.outputs)), found.by))
        for feed, found in zip(feeds, map(run, feeds), strict=True)
    ]
    runs = (list(map(as_array, model.run(None, feed))) for feed in feeds)
    return accuracy.require_within(source, Cases(cases, None, 0.0), runs, max_error)


def as_array(output: Any) -> Array:
    """Returns a tensor as it is, and the elements of a sequence or a map in one row."""
    if not isinstance(output, list | dict):
        return np.asarray(() if output is None else output)
    members = output.values() if isinstance(output, dict) else output
    return np.concatenate([as_array(member).ravel() for member in members] or [np.zeros(0)])


def _type_of(array: Any) -> onnx.TypeProto:
    code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return onnx.helper.make_tensor_type_proto(code, None)


def difference(name: str, actual: Any, expected: Any) -> str | None:
    """How an output of any type differs from ONNX Runtime's, if it does."""
    if isinstance(expected, dict) and actual.keys() == expected.keys():
        actual, expected = (np.array([x[key] for key in expected]) for x in (actual, expected))
    if isinstance(expected, list) and len(actual) == len(expected):
        pairs = zip(actual, expected, strict=True)
        return next(filter(None, (difference(name, *pair) for pair in pairs)), None)
    if isinstance(expected, np.ndarray) and expected.dtype.name in NUMERIC:
        return comparison.difference(name, actual, expected, reference.RUNTIME)
    if not isinstance(expected, list | dict) and np.array_equal(actual, expected):
        return None
    return f"output {name!r} differs from that of {reference.RUNTIME}"
