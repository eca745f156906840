"""Checks a loaded model in parts against the model that it is said to come from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from crosstune.check import comparison, reference
from crosstune.check.cases import given_cases
from crosstune.check.loaded import judge_model
from crosstune.dtypes import NUMERIC
from crosstune.errors import MismatchError, UsageError
from crosstune.files import scratch_folder
from crosstune.frontend.skeleton import read_skeleton
from crosstune.frontend.source import Source, TensorSpec
from crosstune.frontend.support import draws_random_numbers, precision_of
from crosstune.partition.graph_files import WholeGraph
from crosstune.runtime.manifest import accuracy_of
from crosstune.runtime.parted_model import PartedModel


def judge_parts(
    model: PartedModel, source: Source, feed: Mapping[str, Any], threads: int
) -> float | None:
    """Each on the values that reach it. It gives the worst error, where that has a bound."""
    whole, values, errors = WholeGraph(source), model._pipeline.run(feed), []
    if source.output_names != tuple(x.name for x in model.get_outputs()):
        raise UsageError(f"Its outputs are {', '.join(source.output_names)}.")
    for part in model._pipeline.parts:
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
                bound = accuracy_of(part.native._manifest).max_error
                cases = given_cases(cut, [own], threads)
                errors.append(judge_model(part.native, cut, cases, bound)[1])
            elif not draws_random_numbers(graph.node):
                expected = file.runner(threads, is_alone=False)(own)
                for name, theirs in zip(part.outputs, expected, strict=True):
                    if wrong := difference(name, values[name], theirs):
                        raise MismatchError(wrong)
    return max((error for error in errors if error is not None), default=None)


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
