"""The PyTorch model that a user gave, which can be run and exported at any sizes."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.fx.experimental import _config as shape_config
from torch.utils._pytree import tree_flatten, tree_leaves

from crosstune.arrays import Array
from crosstune.errors import ModelError, UsageError
from crosstune.frontend.pytorch.adaptive_pooling import with_general_pooling
from crosstune.frontend.pytorch.arithmetic import arithmetic_of
from crosstune.frontend.pytorch.guards import Guards
from crosstune.frontend.pytorch.programs import guarded_module, tensor_inputs
from crosstune.frontend.pytorch.tensors import as_array, as_tensor
from crosstune.frontend.pytorch_errors import refusing
from crosstune.frontend.shapes import format_shape

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Trace(NamedTuple):
    guards: Guards  # With those that the translation to ONNX has added.
    arithmetic: Sequence[Hashable]


class Original:
    """A module with its example arguments. Its inputs are the tensors among those, by name."""

    def __init__(
        self, name: str, module: torch.nn.Module, arguments: Arguments, input_names: Sequence[str]
    ) -> None:
        self.name = name
        self._module = module
        self._leaves, self._structure = tree_flatten(arguments)
        with refusing(name, "its example inputs cannot be held in NumPy arrays"):
            self.examples = dict(zip(input_names, _arrays(arguments), strict=True))

    def run(self, inputs: Mapping[str, Array]) -> list[Array]:
        """Returns PyTorch's outputs. Raises ModelError if it fails on these inputs."""
        with self._working("PyTorch cannot run it on its example inputs"), _without_tf32():
            args, kwargs = self._arguments(inputs)
            return _arrays(self._module(*args, **kwargs))

    def export(
        self, inputs: Mapping[str, Array], varying: Mapping[str, Sequence[int]], path: Path
    ) -> Trace:
        """Traces it on these inputs, and writes an ONNX file whose `varying` axes are free."""
        # Otherwise PyTorch takes each size to be at least 2, and records no branch on that.
        with shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
            with self._working("torch.export cannot trace it"):
                program = self._traced(inputs, varying)
            with self._working("PyTorch cannot export it to ONNX"):
                exported: Any = torch.onnx.export(with_general_pooling(program), verbose=False)
                _name_inputs(exported.model.graph, list(self.examples))
                exported.save(path, external_data=True)
        outputs = exported.exported_program.graph_signature.output_specs
        if changed := [str(x.target) for x in outputs if "MUTATION" in x.kind.name]:
            raise ModelError(
                f"{self.name}: it changes {', '.join(changed)} in place, and a tuned model keeps "
                "no state. Return the new values as outputs."
            )
        return Trace(Guards(program), arithmetic_of(program))

    def describe(self, shapes: Iterable[Sequence[int | range]]) -> str:
        """Returns a shape for each input, as `--shape` takes them."""
        pairs = zip(self.examples, shapes, strict=True)
        return ", ".join(f"{name}={format_shape(shape)}" for name, shape in pairs)

    def _traced(
        self, inputs: Mapping[str, Array], varying: Mapping[str, Sequence[int]]
    ) -> ExportedProgram:
        arguments, free = self._arguments(inputs), torch.export.ShapesCollection()
        tensors = filter(torch.is_tensor, tree_leaves(arguments))
        for name, tensor in zip(self.examples, tensors, strict=True):
            if axes := varying.get(name):
                free[tensor] = dict.fromkeys(axes, torch.export.Dim.AUTO)
        shapes = free.dynamic_shapes(self._module, *arguments) if varying else None
        return torch.export.export(self._module, *arguments, dynamic_shapes=shapes)

    def _arguments(self, inputs: Mapping[str, Array]) -> Arguments:
        """Puts copies of the inputs in the examples' places, on their devices and in their layouts.

        One tensor that was given twice becomes two, or the export would read only one of them.
        """
        arrays = (inputs[name] for name in self.examples)
        leaves = [_like(x, next(arrays)) if torch.is_tensor(x) else x for x in self._leaves]
        args, kwargs = self._structure.unflatten(leaves)
        return args, kwargs

    @contextlib.contextmanager
    def _working(self, failure: str) -> Iterator[None]:
        with refusing(self.name, failure), torch.no_grad(), _restoring(self._module):
            yield


def open_module(module: Any, examples: Any) -> Original:
    """`examples` are a tensor, a tuple of arguments, or a dict of keyword arguments."""
    if isinstance(module, ExportedProgram):
        return _open_program(module, "the exported program", examples)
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
    with refusing(name, "torch.export cannot trace it"), torch.no_grad(), _restoring(module):
        program = torch.export.export(module, *_as_arguments(examples))  # It names the inputs.
        arguments = _in_its_order(program, _as_arguments(examples))
    return Original(name, module, arguments, list(tensor_inputs(program)))


def open_file(path: Path, examples: Any) -> Original:
    with refusing(str(path), "it is not a file that torch.export.save wrote"):
        program = torch.export.load(path)
    return _open_program(program, str(path), examples)


def _open_program(program: ExportedProgram, name: str, examples: Any) -> Original:
    arguments = program.example_inputs if examples is None else _as_arguments(examples)
    if not arguments:
        raise UsageError(f"{name}: it holds no example inputs. Pass example_inputs=(tensor, ...).")
    with refusing(name, "PyTorch cannot run it on its example inputs"):
        arguments = _in_its_order(program, arguments)
        module = guarded_module(program, arguments)
    return Original(name, module, arguments, list(tensor_inputs(program)))


@contextlib.contextmanager
def default_modes() -> Iterator[None]:
    """Leaves the caller's inference mode and autocast, under which no cost model can be trained."""
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        yield


def _as_arguments(examples: Any) -> Arguments:
    if isinstance(examples, Mapping):
        return (), dict(examples)
    return (tuple(examples) if isinstance(examples, tuple | list) else (examples,)), {}


def _in_its_order(program: ExportedProgram, arguments: Arguments) -> Arguments:
    """Keywords and a dict's keys may come in any order, and the program's inputs have one."""
    structure = program.call_spec.in_spec
    args, kwargs = structure.unflatten(structure.flatten_up_to(arguments))
    return args, kwargs


def _name_inputs(graph: Any, names: Sequence[str]) -> None:
    """The exporter gives an input's name to an output that is that input unchanged."""
    for value in graph.outputs:
        if value.name in names:
            value.name += "_output"
    for value, name in zip(graph.inputs, names, strict=True):
        value.name = name


def _arrays(tree: Any) -> list[Array]:
    return [as_array(x.cpu().contiguous()) for x in tree_leaves(tree) if torch.is_tensor(x)]


def _like(example: torch.Tensor, array: Array) -> torch.Tensor:
    order = range(example.dim()) if example.is_contiguous() else example.dim_order()
    tensor = torch.empty_permuted(
        array.shape, tuple(order), dtype=example.dtype, device=example.device
    )
    return tensor.copy_(as_tensor(np.array(array)))


@contextlib.contextmanager
def _restoring(module: torch.nn.Module) -> Iterator[None]:
    """Puts back the attributes of the module and its parts, which a run at one size may change."""
    attributes = [vars(part) for part in module.modules()]
    held = [x for each in attributes for x in each.values() if type(x) is dict]
    saved = [(x, dict(x)) for x in (*attributes, *held)]
    try:
        yield
    finally:
        for current, before in saved:
            for key in current.keys() - before.keys():
                del current[key]
            current.update(before)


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
