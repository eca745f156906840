"""The model to tune, with its shapes settled and the inputs to check it on."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from crosstune.arrays import Array, read_arrays
from crosstune.errors import UsageError
from crosstune.files import scratch_folder
from crosstune.frontend.shapes import format_shape
from crosstune.frontend.source import Source, open_model
from crosstune.tuning.settings import Settings, listed

Opened = tuple[Source, dict[str, Array] | None]  # The inputs are None unless the user gave some.


@contextmanager
def opened(model: Any, settings: Settings) -> Iterator[list[Opened]]:
    """One for each set of shapes."""
    is_path, examples = isinstance(model, str | os.PathLike), settings.example_inputs
    if is_path and not os.fspath(model).endswith(".pt2"):
        if examples is not None:
            raise UsageError("example_inputs are for PyTorch. Give an ONNX model inputs instead.")
        yield _variants(model, listed(settings.shapes), listed(settings.inputs))
        return
    if any(listed(settings.shapes)) or listed(settings.inputs):
        raise UsageError(
            "A PyTorch model takes its shapes and inputs from its example inputs. Leave --shape "
            "and --inputs out."
        )
    from crosstune.check import cases, verdict
    from crosstune.frontend import pytorch

    with scratch_folder() as folder:
        if is_path:
            source, inputs, outputs = pytorch.open_file(Path(model), examples, folder)
        else:
            source, inputs, outputs = pytorch.open_module(model, examples, folder)
        (case,) = cases.given_cases(source, [inputs], 1).cases
        verdict.require_faithful(source, case, outputs, "PyTorch's")
        yield [(source, inputs)]


def _variants(model: str | os.PathLike[str], shapes: list[Any], inputs: list[Any]) -> list[Opened]:
    if any(shapes) and inputs and len(shapes) != len(inputs):
        raise UsageError(
            f"There are {len(shapes)} sets of shapes and {len(inputs)} of inputs. The inputs fix "
            "the shapes, so leave --shape out."
        )
    pairs = list(itertools.zip_longest(shapes, inputs)) or [(None, None)]
    variants = [_with_inputs(model, *pair) for pair in pairs]
    if len({source.inputs for source, _ in variants}) < len(variants):
        raise UsageError("The same set of shapes is given twice. Give each one once.")
    return variants


def _with_inputs(
    model: str | os.PathLike[str],
    shapes: Mapping[str, Sequence[int]] | None,
    inputs: Mapping[str, Array] | str | os.PathLike[str] | None,
) -> Opened:
    fixed = {name: tuple(map(int, shape)) for name, shape in (shapes or {}).items()}
    if inputs is None:
        return open_model(model, fixed), None
    arrays = read_arrays(inputs) if isinstance(inputs, str | os.PathLike) else inputs
    if not isinstance(arrays, Mapping) or not all(
        isinstance(array, np.ndarray | np.generic) for array in arrays.values()
    ):
        raise UsageError("Give inputs as a dict of NumPy arrays by name, or as an .npz file.")
    for name, array in arrays.items():
        if fixed.setdefault(name, array.shape) != array.shape:
            raise UsageError(
                f"--inputs makes {name} {format_shape(array.shape)}, and --shape makes it "
                f"{format_shape(fixed[name])}. Leave --shape out."
            )
    try:
        source = open_model(model, fixed, arrays)
    except UsageError as error:
        raise UsageError(f"With the shapes of --inputs: {error}") from None
    for spec in source.inputs:
        if spec.name not in arrays:
            raise UsageError(f"--inputs has no array for the input {spec.name}. Give all of them.")
        if (dtype := arrays[spec.name].dtype) != spec.dtype:
            raise UsageError(f"--inputs has {spec.name} as {dtype}. Convert it to {spec.dtype}.")
    return source, {name: np.asarray(array, order="C") for name, array in arrays.items()}
