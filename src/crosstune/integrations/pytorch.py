"""`torch.compile(model, backend="crosstune")`, for inference.

Dynamo hands over a graph whose arguments include the weights, and sizes that may vary. A tuned
model has the weights built in, so there is one for each set of them. On a CPU it takes ranges.
"""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from crosstune.errors import ModelError, UsageError
from crosstune.files import scratch_folder
from crosstune.frontend.pytorch.tensors import as_array
from crosstune.integrations import dynamic_sizes
from crosstune.integrations.graph_split import Forward, SplitGraph, split_graph
from crosstune.integrations.weight_watch import WeightWatch
from crosstune.runtime.loading import load
from crosstune.runtime.model import Model
from crosstune.tuning.tune import tune

__all__ = ["backend"]

_OPTIONS = (
    "budget_s",
    "trials",
    "threads",
    "seed",
    "cost_model",
    "learn",
    "precision",
    "max_error",
)
_USUAL_BUDGET_S = 60.0


def backend(
    graph: torch.fx.GraphModule,
    examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    *,
    mode: str | None = None,
) -> Forward:
    """`mode` chooses among the settings of PyTorch's own compiler, and has no effect here.

    The model is built again when PyTorch has changed a weight. A write that goes around PyTorch,
    through a NumPy array or a pointer, can be missed: call `torch.compiler.reset()` after it.
    """
    if unknown := sorted(set(options or ()) - set(_OPTIONS)):
        raise UsageError(f"Unknown options {unknown}. Use some of {', '.join(_OPTIONS)}.")
    compiled = _CompiledGraph(graph, {"budget_s": _USUAL_BUDGET_S, **(options or {})})
    return lambda *arguments: compiled.run(arguments)


def _as_tensor(value: Any, device: torch.device | None) -> torch.Tensor:
    if isinstance(value, np.ndarray) and value.dtype.name == "bfloat16":
        value = torch.from_numpy(value.view(np.int16)).view(torch.bfloat16)
    return torch.as_tensor(value, device=device)


def _is_weight(value: Any) -> bool:
    return isinstance(value, torch.nn.Parameter) or hasattr(value, "_dynamo_static_input_type")


class _FedModule(torch.nn.Module):
    """Takes only the tensors that vary."""

    def __init__(self, graph: Forward, arguments: Sequence[Any], fed: Sequence[int]) -> None:
        super().__init__()
        self._forward, self._fed, self._arguments = [graph], fed, list(arguments)
        for place, value in enumerate(arguments):
            if torch.is_tensor(value):
                self._arguments[place] = None
                if place not in fed:
                    # A copy, since the exporter lends what it is given to NumPy for good.
                    self.register_buffer(f"weight{place}", value.detach().clone())

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given = dict(zip(self._fed, tensors, strict=True))
        arguments = (
            given.get(place, getattr(self, f"weight{place}", value))
            for place, value in enumerate(self._arguments)
        )
        return tuple(self._forward[0](*arguments))


class _Built(NamedTuple):
    model: Model
    watch: WeightWatch  # It holds the weights, so that no other tensor comes to have their `id`.
    examples: Sequence[Sequence[int]]  # Their shapes.

    def takes(self, shapes: Sequence[Sequence[int]]) -> bool:
        return dynamic_sizes.takes(
            [x.shape for x in self.model.get_inputs()], self.examples, shapes
        )


class _CompiledGraph:
    def __init__(self, graph: torch.fx.GraphModule, options: Mapping[str, Any]) -> None:
        self._graph, self._options = graph, options
        self._split: SplitGraph | None = None
        self._fed: list[int] = []  # Places among the split graph's tensors, as are the weights.
        self._weights: list[int] = []
        self._built: dict[Hashable, _Built] = {}
        self._searched: set[Hashable] = set()
        self._varying: list[list[int]] = []  # For each fed tensor, the axes that get ranges.

    def run(self, arguments: Sequence[Any]) -> Sequence[Any]:
        if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in arguments):
            raise UsageError("crosstune computes no gradients. Call it under torch.no_grad().")
        split = self._split or self._prepare(arguments)
        if not (self._fed and split.devices):  # It computes only constants and numbers.
            return self._graph(*arguments)  # type: ignore[no-any-return]
        tensors, numbers, fixed = split.before(*arguments)
        shapes = tuple(tensors[place].shape for place in self._fed)
        # By their text, since 0.0 equals -0.0 and a NaN equals nothing.
        key = shapes, repr(fixed), tuple(id(tensors[place]) for place in self._weights)
        built = self._built.get(key) or self._built.get(key[1:])
        if built is None or built.watch.has_changed() or not built.takes(shapes):
            built = self._build(split, tensors, numbers, fixed)
            self._built[key[1:] if any(self._varying) else key] = built
        values = [x.detach() for x in map(tensors.__getitem__, self._fed)]
        arrays = [x.contiguous() if x.is_cuda else as_array(x) for x in values]
        arrays += [np.array(number, np.float32) for number in numbers]
        feed = {x.name: array for x, array in zip(built.model.get_inputs(), arrays, strict=True)}
        pairs = zip(built.model.run(None, feed), split.devices, strict=True)
        return split.after(*arguments, *(_as_tensor(x, on) for x, on in pairs))

    def _prepare(self, arguments: Sequence[Any]) -> SplitGraph:
        devices = {str(x.device) for x in arguments if torch.is_tensor(x)}
        if others := sorted(devices - {"cpu", "cuda:0"}):
            raise UsageError(
                f"crosstune takes tensors on the CPU or on cuda:0, not on {others[0]}. "
                "CUDA_VISIBLE_DEVICES chooses which GPU that is."
            )
        if "cuda:0" in devices:
            self._options = {**self._options, "target": "cuda"}
        varying = dynamic_sizes.read_sizes_from_tensors(self._graph)
        split = split_graph(self._graph, arguments)
        tensors, _, _ = split.before(*arguments)
        self._weights = [place for place, x in enumerate(tensors) if _is_weight(x)]
        self._fed = [place for place, x in enumerate(tensors) if not _is_weight(x)]
        by_tensor = {id(x): axes for x, axes in zip(arguments, varying, strict=True)}
        if "cuda:0" not in devices:
            self._varying = [by_tensor[id(tensors[place])] for place in self._fed]
        self._split = split
        return split

    def _build(
        self,
        split: SplitGraph,
        tensors: Sequence[torch.Tensor],
        numbers: Sequence[float],
        fixed: Sequence[Any],
    ) -> _Built:
        own = *self._graph.parameters(), *self._graph.buffers()
        watch = WeightWatch([*(tensors[place] for place in self._weights), *own])
        arguments = [*tensors, *(torch.tensor(x, dtype=torch.float32) for x in numbers), *fixed]
        fed = [*self._fed, *range(len(tensors), len(tensors) + len(numbers))]
        examples = tuple(arguments[place].detach().clone() for place in fed)
        # Other weights or floats leave the loops as they were, so the earlier search serves.
        shapes = [] if any(self._varying) else [x.shape for x in examples]
        sizes = *shapes, *(x for x in fixed if not isinstance(x, float))
        options = {**self._options, "trials": 0} if sizes in self._searched else self._options
        with scratch_folder() as folder:
            module, path = _FedModule(split.tensors, arguments, fed).eval(), folder / "model.ct"
            self._tune(module, path, examples, options)
            self._searched.add(sizes)
            return _Built(load(path), watch, [x.shape for x in examples])

    def _tune(
        self, module: _FedModule, path: Path, examples: Sequence[Any], options: Mapping[str, Any]
    ) -> None:
        options = {**options, "native": True}  # PyTorch itself runs what cannot be compiled.
        for is_generous in (True, False) if any(self._varying) else ():
            shapes = {
                f"tensors_{number}": dynamic_sizes.ranges_around(x.shape, axes, is_generous)
                for number, (x, axes) in enumerate(zip(examples, self._varying, strict=False))
            }
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "The model does not work at every size")
                    tune(module, path, example_inputs=examples, shapes=shapes, **options)
                return
            except (ModelError, UsageError) as error:
                refusal = error
        tune(module, path, example_inputs=examples, **options)
        if any(self._varying):
            warnings.warn(f"This graph is tuned anew for each shape. {refusal}", stacklevel=1)
            self._varying = []
