"""A PyTorch module or exported program as an ONNX file, by PyTorch's own exporter."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from crosstune.arrays import Array, array_type
from crosstune.errors import ModelError, UsageError
from crosstune.frontend.pytorch_errors import refusing
from crosstune.frontend.skeleton import read_skeleton
from crosstune.frontend.source import Source, open_model

Shapes = Mapping[str, Any]


class Export(NamedTuple):
    source: Source
    inputs: dict[str, Array]
    outputs: list[Array]  # PyTorch's own, for those inputs.


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """On a GPU, PyTorch's convolutions use it unasked, which would fail a float32 check."""
    backends: Any = torch.backends
    settings = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul
    before = [x.fp32_precision for x in settings]
    try:
        for x in settings:
            x.fp32_precision = "ieee"
        yield
    finally:
        for x, precision in zip(settings, before, strict=True):
            x.fp32_precision = precision


def open_module(module: Any, examples: Any, folder: Path, shapes: Shapes | None = None) -> Export:
    """`examples` are a tensor, a tuple of arguments, or a dict of keyword arguments.

    `shapes` has ranges, by the names of the arguments.
    """
    if isinstance(module, torch.export.ExportedProgram):
        return _open_program(module, "the exported program", examples, folder, shapes)
    if not isinstance(module, torch.nn.Module):
        raise UsageError(
            f"The model is a {type(module).__name__}. Pass the path of an ONNX or .pt2 file, or a "
            "torch.nn.Module."
        )
    name = type(module).__name__
    if examples is None:
        raise UsageError(f"{name}: a PyTorch module needs example_inputs=(tensor, ...).")
    if any(part.training for part in module.modules()):
        raise UsageError(f"{name}: it is in training mode. Call its eval() first.")
    with refusing(name, "torch.export cannot trace it"), torch.no_grad():
        program = torch.export.export(module, *_arguments(examples))
        if shapes:
            varying = _varying_axes(program, module, examples, shapes)
            program = torch.export.export(module, *_arguments(examples), dynamic_shapes=varying)
    return _open_program(program, name, examples, folder, shapes)


def _varying_axes(
    program: torch.export.ExportedProgram, module: Any, examples: Any, shapes: Shapes
) -> Any:
    """`program` is an export at fixed sizes, which says what the inputs are called."""
    varying, arguments = torch.export.ShapesCollection(), _arguments(examples)
    for name, x in zip(program.graph_signature.user_inputs, tree_leaves(arguments), strict=True):
        axes = [axis for axis, n in enumerate(shapes.get(str(name), ())) if isinstance(n, range)]
        if axes:
            varying[x] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    return varying.dynamic_shapes(module, *arguments)


def open_file(path: Path, examples: Any, folder: Path, shapes: Shapes | None = None) -> Export:
    with refusing(str(path), "it is not a file that torch.export.save wrote"):
        program = torch.export.load(path)
    return _open_program(program, str(path), examples, folder, shapes)


def _arguments(examples: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(examples, Mapping):
        return (), dict(examples)
    return (tuple(examples) if isinstance(examples, tuple | list) else (examples,)), {}


def _arrays(tree: Any) -> list[Array]:
    return [as_array(x.cpu().contiguous()) for x in tree_leaves(tree) if torch.is_tensor(x)]


def as_array(x: torch.Tensor) -> Array:
    """It shares the memory."""
    if x.dtype == torch.bfloat16:
        return x.detach().view(torch.int16).numpy().view(array_type("bfloat16"))
    return x.detach().numpy()


def _open_program(
    program: torch.export.ExportedProgram,
    name: str,
    examples: Any,
    folder: Path,
    ranges: Shapes | None,
) -> Export:
    arguments = program.example_inputs if examples is None else _arguments(examples)
    if not arguments:
        raise UsageError(f"{name}: it holds no example inputs. Pass example_inputs=(tensor, ...).")
    with refusing(name, "PyTorch cannot run it on its example inputs"), torch.no_grad():
        # Keywords and a dict's keys may come in any order, and the export's inputs have one.
        structure = program.call_spec.in_spec
        arguments = structure.unflatten(structure.flatten_up_to(arguments))
        pure = program.run_decompositions({})  # Whatever it changes in place is now an output.
        changed = [x.target for x in pure.graph_signature.output_specs if "MUTATION" in x.kind.name]
        if not changed:
            args, kwargs = tree_map_only(torch.Tensor, torch.clone, arguments)
            with _without_tf32():
                expected, arrays = _arrays(program.module()(*args, **kwargs)), _arrays(arguments)
    if changed:
        raise ModelError(
            f"{name}: it changes {', '.join(map(str, changed))} in place, and a tuned model keeps "
            "no state. Return the new values as outputs."
        )
    path = folder / "model.onnx"
    with refusing(name, "PyTorch cannot export it to ONNX"):
        torch.onnx.export(program, f=path, verbose=False, external_data=True)
    names = [value.name for value in read_skeleton(path, name).graph.input]
    inputs = dict(zip(names, arrays, strict=False))
    shapes = {name: array.shape for name, array in inputs.items()} | dict(ranges or {})
    source = open_model(path, shapes, inputs, ranged=bool(ranges), lenient=True, label=name)
    if source.ranges:  # The exporter names an axis anew for each input, unless a shape ties them.
        source = source.with_ranges(source.ranges.joined([x.shape for x in inputs.values()]))
    if len(source.output_names) != len(expected):
        raise ModelError(f"{name}: some of its outputs are not tensors. Return tensors only.")
    return Export(source, inputs, expected)
