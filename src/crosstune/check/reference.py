"""ONNX Runtime, as the reference for a model's outputs and for its speed.

Where it lacks the model's opset or one of its operators, ONNX's own evaluator gives the outputs.
"""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from crosstune.arrays import Array
from crosstune.check.widened import as_numbers, widen
from crosstune.errors import ModelError
from crosstune.frontend.exact_sums import keep_sums_exact
from crosstune.frontend.skeleton import read_skeleton
from crosstune.frontend.source import Source
from crosstune.frontend.walks import nodes_behind
from crosstune.frontend.weights import load_tensor, stored_tensors
from crosstune.runtime.cpu import usable_cores
from crosstune.runtime.exact_session import exact_session
from crosstune.runtime.parts import brief
from crosstune.runtime.without_telemetry import onnxruntime

RUNTIME, EVALUATOR = "ONNX Runtime", "ONNX's reference evaluator"

Feed = Mapping[str, Array]
Run = Callable[[Feed], list[Array]]

_LACKS = re.compile(
    "NOT_IMPLEMENTED|is under development|not a registered function"
    "|No Op registered|not supported|Unsupported|is not defined for",
)


class Expected(NamedTuple):
    outputs: Sequence[Array]
    by: str


def open_session(
    model: Any, threads: int, optimised: bool, weights: Feed | None = None, exact: bool = False
) -> Run:
    """`model` is a path or a file's bytes. `weights` stand in for its external data.

    If it is `exact`, no sum of bytes saturates, and quantised tensors are rounded as written.
    """
    levels = onnxruntime.GraphOptimizationLevel
    held = {
        name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in (weights or {}).items()
    }

    def new_options() -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        if exact:
            options.graph_optimization_level = levels.ORT_ENABLE_EXTENDED
            for name in ("disable_quant_qdq", "disable_double_qdq_remover"):
                options.add_session_config_entry(f"session.{name}", "1")
        elif not optimised:
            options.graph_optimization_level = levels.ORT_DISABLE_ALL
        if held:
            options.add_external_initializers(list(held), list(held.values()))
        return options

    if exact:
        session = exact_session(model, new_options)
    else:
        session = onnxruntime.InferenceSession(model, new_options(), ["CPUExecutionProvider"])
    session.weights = held  # It does not copy them.
    return lambda feed: session.run(None, feed)


def _open_whole(source: Source, threads: int) -> Run:
    if source.precision == "bfloat16":
        return open_part(source, part_of(source), RUNTIME)
    return open_session(source.path, threads, optimised=True)


def _refusal(source: Source, error: Exception) -> ModelError:
    return ModelError(
        f"{source.name}: ONNX Runtime cannot run it, so no result could be checked "
        f"({brief(error)}). Check the input shapes, give real inputs with --inputs, or export the "
        "model again."
    )


def onnxruntime_call(source: Source, inputs: Feed, threads: int) -> Callable[[], list[Array]]:
    """A function that runs the model on these inputs. It holds a copy of the weights."""
    try:
        run = _open_whole(source, threads)
        run(inputs)
    except Exception as error:  # Its exceptions have no common base.
        raise _refusal(source, error) from error
    return lambda: run(inputs)


class Reference:
    """Gives the outputs for any inputs. It holds a copy of the weights."""

    def __init__(self, source: Source, threads: int) -> None:
        self._source, self._threads, self._by = source, threads, RUNTIME
        self._run: Run | None = None

    @property
    def is_open(self) -> bool:
        """False if the model itself was refused, and not just some inputs."""
        return self._run is not None

    def __call__(self, inputs: Feed) -> Expected:
        try:
            self._run = self._run or _open_whole(self._source, self._threads)
            return Expected(self._run(inputs), self._by)
        except Exception as error:
            if self._by == RUNTIME and _LACKS.search(str(error)):
                with contextlib.suppress(Exception):  # It fails with whatever NumPy raises.
                    run = open_part(self._source, part_of(self._source), EVALUATOR)
                    outputs, self._run, self._by = run(inputs), run, EVALUATOR
                    return Expected(outputs, EVALUATOR)
            raise _refusal(self._source, error) from error


def part_of(source: Source) -> onnx.ModelProto:
    """The skeleton of what `source.output_names` need, which may be any of the model's values."""
    model = read_skeleton(source.path, source.name)
    old, (nodes, needed) = model.graph, nodes_behind(model.graph, source.output_names)
    weights = [tensor for tensor in old.initializer if tensor.name in needed]
    names = needed | {spec.name for spec in source.inputs}
    inputs = [value for value in old.input if value.name in names]
    outputs = [onnx.ValueInfoProto(name=name) for name in source.output_names]
    model.graph.CopyFrom(onnx.helper.make_graph(nodes, "part", inputs, outputs, weights))
    return model


def open_part(source: Source, part: onnx.ModelProto, by: str) -> Run:
    """Runs it node by node as it is written, with no optimiser."""
    model, weights = onnx.ModelProto(), {}
    model.CopyFrom(part)
    if source.precision == "bfloat16":
        widen(model, source.path.parent)
    keep_sums_exact(model)
    initializers = {tensor.name for tensor in model.graph.initializer}
    for tensor in stored_tensors(model.graph):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            value = load_tensor(tensor, source.path.parent)
            if by == RUNTIME and tensor.name in initializers:
                weights[tensor.name] = value  # A file's bytes could hold only 2 GB.
            else:
                tensor.CopyFrom(onnx.numpy_helper.from_array(value, tensor.name))
    if by == RUNTIME:
        exact = source.precision == "int8"
        run = open_session(model.SerializeToString(), usable_cores(), False, weights, exact)
    else:
        run = open_evaluator(model)
    return lambda feed: run({name: as_numbers(x) for name, x in feed.items()})


def open_evaluator(model: onnx.ModelProto, operators: Sequence[Any] = ()) -> Run:
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(model, new_ops=list(operators))

    def run(feed: Feed) -> list[Array]:
        with warnings.catch_warnings(action="ignore"):
            return [np.asarray(output) for output in evaluator.run(None, dict(feed))]

    return run
