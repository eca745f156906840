"""`tune_kernel`: one operator, written as a TVM tensor expression."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tvm
from tvm import te

from crosstune.arrays import Array
from crosstune.check import cases, verdict
from crosstune.check.inputs import sample_inputs
from crosstune.errors import MismatchError, ModelError, UsageError
from crosstune.files import scratch_folder
from crosstune.frontend.expressions.translation import shape_of, stages, to_onnx
from crosstune.frontend.source import Source, open_model
from crosstune.runtime.loading import load
from crosstune.runtime.model import Model
from crosstune.tuning.result import TuneResult
from crosstune.tuning.settings import Settings, listed
from crosstune.tuning.tune import run_tuning


class TunedKernel:
    """Made by `tune_kernel`. It takes an array for each input, and returns new arrays."""

    def __init__(self, model: Model, result: TuneResult) -> None:
        self.result = result
        self._model, self._names = model, [spec.name for spec in model.get_inputs()]

    def __call__(self, *arrays: Array) -> Any:
        if len(arrays) != len(self._names):
            raise UsageError(f"The kernel takes {self._names}, but was given {len(arrays)} arrays.")
        outputs = self._model.run(None, dict(zip(self._names, arrays, strict=True)))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def tune_kernel(
    tensors: te.Tensor | Sequence[te.Tensor],
    out: str | os.PathLike[str] | None = None,
    *,
    constants: Mapping[te.Tensor, Array] | None = None,
    example_inputs: Sequence[Array] | None = None,
    budget_s: float = 60.0,
    trials: int | None = None,
    threads: int | None = None,
    seed: int = 0,
    learn: bool = True,
) -> TunedKernel:
    """Tunes a tensor expression for this CPU, and checks it against TVM's own build of it.

    `tensors` lists placeholders and results, as for `te.create_prim_func`. If it names no
    placeholder, they are taken in order of first use. Those in `constants` are built in, and packed
    as weights are. With `out`, the result is also kept as a file that `load` opens.
    """
    started, given, constants = time.monotonic(), listed(tensors), constants or {}
    if not all(isinstance(x, te.Tensor) for x in (*given, *constants)):
        raise UsageError("Pass tensors that te.placeholder and te.compute made.")
    results = [x for x in given if not isinstance(x.op, te.PlaceholderOp)]
    if not results:
        raise UsageError("There is nothing to compute. Pass the result of a te.compute.")
    values = {x.op: _fitting(x, array) for x, array in constants.items()}
    used = [x for x in stages(results) if isinstance(x.op, te.PlaceholderOp)]
    named = [x for x in given if isinstance(x.op, te.PlaceholderOp)] or used
    inputs = {x.op: x for x in named if x.op not in values}
    if missing := [x.name for x in used if x.op not in inputs and x.op not in values]:
        raise UsageError(f"The placeholders {missing} are used. List them with the others.")
    names = _distinct([x.name for x in (*inputs.values(), *results)])
    sides = (
        dict(zip(names, inputs.values(), strict=False)),
        dict(zip(names[len(inputs) :], results, strict=True)),
    )
    label = results[0].name
    with scratch_folder() as folder:
        path, artifact = Path(folder, "kernel.onnx"), out or Path(folder, "kernel.ct")
        onnx.save(to_onnx(*sides, values), path)
        try:
            source = replace(open_model(path), name=label)
            feed = _examples(source, sides[0], example_inputs, seed)
            arrays = dict(zip(inputs, feed.values(), strict=True)) | values
            _check_translation(
                source, feed, [(op.output(0), x) for op, x in arrays.items()], results
            )
            settings = Settings(
                given_budget_s=budget_s,
                trials=trials,
                native=True,
                threads=threads,
                seed=seed,
                learn=learn,
                inputs=feed,
            )
            result = run_tuning(path, artifact, settings, lambda progress: None, started)
        except (ModelError, MismatchError) as error:
            raise type(error)(str(error).replace(str(path), label)) from None
        return TunedKernel(load(artifact), result)


def _fitting(tensor: te.Tensor, array: Any) -> Array:
    wanted = shape_of(tensor), str(tensor.dtype)
    if not isinstance(array, np.ndarray | np.generic) or (array.shape, array.dtype) != wanted:
        raise UsageError(
            f"{tensor.name} needs a NumPy array of {wanted[1]} with shape {wanted[0]}."
        )
    return np.asarray(array, order="C")


def _distinct(names: Sequence[str]) -> list[str]:
    return [f"{name}:{n}" if names.count(name) > 1 else name for n, name in enumerate(names)]


def _examples(
    source: Source, inputs: Mapping[str, te.Tensor], given: Sequence[Array] | None, seed: int
) -> dict[str, Array]:
    if given is None:
        return sample_inputs(source, seed)
    if len(given := listed(given)) != len(inputs):
        raise UsageError(f"Give example_inputs an array for each of {list(inputs)}.")
    return {name: _fitting(inputs[name], x) for name, x in zip(inputs, given, strict=True)}


def _check_translation(
    source: Source,
    feed: Mapping[str, Array],
    arguments: Sequence[tuple[te.Tensor, Array]],
    results: Sequence[te.Tensor],
) -> None:
    (case,) = cases.given_cases(source, [feed], 1).cases  # First, as only it checks indices.
    function = tvm.compile(te.create_prim_func([*(x for x, _ in arguments), *results]), "llvm")
    outputs = [tvm.runtime.empty(shape_of(x), x.dtype) for x in results]
    function(*(tvm.runtime.tensor(array) for _, array in arguments), *outputs)
    verdict.require_faithful(source, case, [output.numpy() for output in outputs], "TVM's")
