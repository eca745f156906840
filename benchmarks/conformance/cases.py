"""The standard's cases, and some of them again in each older opset that has their operator."""

import functools
import re
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.loader import load_model_tests

from crosstune.frontend.walks import nested_nodes

OLDEST_OPSET = 11

_PLAIN = {"float32", "bool", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64))}
_CONTROL_FLOW = {"If", "Loop", "Scan", "SequenceMap"}
_PER_VERSION = 2


class Case(NamedTuple):
    operator: str
    model: onnx.ModelProto
    data: list[tuple[list, list]]  # Inputs, and the outputs that they must give.
    rtol: float
    atol: float

    @property
    def counts(self) -> bool:
        """Whether it has float32, integer and boolean tensors alone, and no control flow."""
        values = [x for pair in self.data for side in pair for x in side]
        types = {
            x.type.WhichOneof("value") for x in (*self.model.graph.input, *self.model.graph.output)
        }
        operators = {node.op_type for node in nested_nodes(self.model.graph.node)}
        plain = all(isinstance(x, np.ndarray) and x.dtype.name in _PLAIN for x in values)
        return plain and types == {"tensor_type"} and not operators & _CONTROL_FLOW

    def matches(self, actual, expected) -> bool:
        if isinstance(expected, list):
            return len(actual) == len(expected) and all(map(self.matches, actual, expected))
        if not isinstance(expected, np.ndarray) or not isinstance(actual, np.ndarray):
            return actual is None and expected is None
        if expected.dtype.kind in "OU":
            return actual.shape == expected.shape and actual.tolist() == expected.tolist()
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            return False
        if "float" in expected.dtype.name:
            a, b = actual.astype(float), expected.astype(float)
            return np.allclose(a, b, self.rtol, self.atol, equal_nan=True)
        return np.array_equal(actual, expected)

    @property
    def feeds(self) -> list[dict]:
        names = [value.name for value in self.model.graph.input]
        return [dict(zip(names, inputs, strict=True)) for inputs, _ in self.data]

    @property
    def passes_in_onnxruntime(self) -> bool:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        try:
            session = onnxruntime.InferenceSession(self.model.SerializeToString(), options)
            results = [session.run(None, feed) for feed in self.feeds]
        except Exception:  # It lacks the operator, a type or the opset.
            return False
        return self.matches(results, [outputs for _, outputs in self.data])


def _array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list):
        return list(map(_array, value))
    return np.asarray(value) if isinstance(value, np.generic) else value


@functools.cache
def standard() -> dict[str, Case]:
    np.random.seed(0)
    with warnings.catch_warnings(action="ignore"):
        tests = {test.name: test for test in load_model_tests(kind="node")}
    cases = {}
    for name, test in sorted(tests.items()):
        # An expanded case is another's operator, written out as its definition.
        whole = tests.get(re.sub(r"_expanded(_ver\d+)?$", "", name), test)
        data = [([*map(_array, x)], [*map(_array, y)]) for x, y in test.data_sets]
        cases[name] = Case(
            whole.model.graph.node[-1].op_type, test.model, data, test.rtol, test.atol
        )
    return cases


def older() -> dict[str, Case]:
    """Named `CASE@OPSET`. It is kept where ONNX Runtime shows that its outputs still hold."""
    found, versions = {}, {}
    for name, case in standard().items():
        if len(case.model.graph.node) == 1 and case.counts and not case.model.graph.node[0].domain:
            for opset in _versions(case):
                taken = versions.setdefault((case.operator, opset), [])
                if len(taken) < _PER_VERSION and (moved := _moved(case, opset)):
                    taken.append(name)
                    found[f"{name}@{opset}"] = moved
    return found


def _versions(case: Case) -> Iterator[int]:
    for opset in range(OLDEST_OPSET, case.model.opset_import[0].version):
        if onnx.defs.has(case.operator, opset):
            since = onnx.defs.get_schema(case.operator, opset).since_version
            if opset in (since, OLDEST_OPSET):
                yield opset


def _moved(case: Case, opset: int) -> Case | None:
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    model.opset_import[0].version, model.ir_version = opset, 8
    return moved if (moved := case._replace(model=model)).passes_in_onnxruntime else None
