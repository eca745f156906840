"""The tuned models that stand in for one graph from Dynamo.

A graph's arguments include the weights, and sizes that may vary. A tuned model has the weights
built in, so each set of them has its own. On a CPU a model takes ranges.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from crosstune.errors import MismatchError, ModelError, UsageError
from crosstune.files import scratch_folder
from crosstune.frontend.pytorch.tensors import as_array, as_tensor
from crosstune.integrations import dynamic_sizes
from crosstune.integrations.graph_split import SplitGraph, split_graph
from crosstune.integrations.memory_order import (
    Order,
    from_memory_order,
    in_memory_order,
    may_overlap,
    order_of,
)
from crosstune.integrations.weight_watch import WeightWatch
from crosstune.runtime.loading import load
from crosstune.runtime.model import Model
from crosstune.tuning.tune import tune
from crosstune.tuning.variants import SuggestedShapes

_MOST_MODELS = 32  # For one set of weights. Each has a copy of them.
_SLOW_TO_COMPARE_BYTES = 1 << 22


class _Built(NamedTuple):
    model: Model
    fixed: str  # The numbers that are built in, as text: 0.0 equals -0.0, and a NaN nothing.
    taken: Sequence[dynamic_sizes.Taken]
    examples: Sequence[Sequence[int]]  # The shapes that it was built on.


class _WeightSet(NamedTuple):
    watch: WeightWatch
    built: list[_Built]
    # When the memory of a weight is freed, its reference's callback drops the set.
    references: Sequence[weakref.ref[torch.UntypedStorage]]


class _Call(NamedTuple):
    """One call's arguments, as `SplitGraph.before` sorts them."""

    tensors: Sequence[torch.Tensor]
    numbers: Sequence[float]
    fixed: Sequence[Any]


class TunedGraph:
    def __init__(
        self, graph: torch.fx.GraphModule, arguments: Sequence[Any], options: Mapping[str, Any]
    ) -> None:
        """Raises a CrosstuneError if the graph cannot be compiled. It tunes nothing yet."""
        is_on_gpu = _device_of(arguments) == "cuda:0"
        self._options = {**options, "native": True} | ({"target": "cuda"} if is_on_gpu else {})
        varying = dynamic_sizes.read_sizes_from_tensors(graph)
        self._split = split = split_graph(graph, arguments)
        self._constants = [*graph.parameters(), *graph.buffers()]
        tensors, _, _ = split.before(*arguments)
        # The places among `tensors` of those that a model is fed, and how each lies in memory.
        self._fed = {
            place: order_of(x)
            for place, x in enumerate(tensors)
            if place in split.changed or not _is_weight(x)
        }
        by_tensor = {id(x): axes for x, axes in zip(arguments, varying, strict=True)}
        # For each array that a model is fed, the axes that get ranges.
        self._varying = [
            [] if is_on_gpu else list(map(order.index, by_tensor[id(tensors[place])]))
            for place, order in self._fed.items()
        ]
        self._weight_sets: dict[Hashable, _WeightSet] = {}
        self._searched: set[Hashable] = set()

    def run(self, arguments: Sequence[Any], may_build: bool) -> Sequence[Any] | None:
        """Returns the graph's outputs, or None, with nothing changed, if PyTorch has to run it.

        Raises a CrosstuneError if the model that these arguments need cannot be built.
        """
        split = self._split
        if not (self._fed and split.devices):  # It computes only constants, views and numbers.
            return None
        call = _Call(*split.before(*arguments))
        changed = [call.tensors[place] for place in split.changed]
        if any(may_overlap(a, b) for a in changed for b in call.tensors if a is not b):
            return None
        fed = [in_memory_order(call.tensors[n].detach(), order) for n, order in self._fed.items()]
        if not (model := self._model_for(call, [x.shape for x in fed], may_build)):
            return None
        arrays = [x.contiguous() if x.is_cuda else as_array(x) for x in fed]
        arrays += [np.array(number, np.float32) for number in call.numbers]
        feed = {x.name: array for x, array in zip(model.get_inputs(), arrays, strict=True)}
        try:
            outputs = model.run(None, feed)
        except UsageError:  # Such as an index out of range, for which PyTorch has its own error.
            return None
        results = list(map(_result, outputs, split.devices, split.orders))
        with torch.no_grad():
            for tensor in reversed(changed):
                tensor.copy_(results.pop())
        return split.after(*arguments, *results)

    def _model_for(
        self, call: _Call, shapes: Sequence[Sequence[int]], may_build: bool
    ) -> Model | None:
        weights = [x for place, x in enumerate(call.tensors) if place not in self._fed]
        models, fixed = self._weight_set([*weights, *self._constants]).built, repr(call.fixed)
        for built in models:
            if built.fixed == fixed and dynamic_sizes.takes(built.taken, built.examples, shapes):
                return built.model
        if not may_build:
            return None
        if len(models) == _MOST_MODELS:
            raise ModelError(f"It has been built for {_MOST_MODELS} sets of shapes or numbers.")
        new = self._build(call)
        models[:] = [x for x in models if not _replaces(new, x)] + [new]
        return new.model

    def _weight_set(self, weights: Sequence[torch.Tensor]) -> _WeightSet:
        """Returns the models for these weights. There are none if the weights have changed."""
        sets, storages = self._weight_sets, [x.untyped_storage() for x in weights]
        key = tuple(map(id, storages)), tuple((x.storage_offset(), x.shape) for x in weights)
        if key not in sets or sets[key].watch.has_changed(weights):
            references = [weakref.ref(x, lambda _: sets.pop(key, None)) for x in storages]
            sets[key] = _WeightSet(WeightWatch(weights), [], references)
            if (size_bytes := sets[key].watch.compared_bytes) > _SLOW_TO_COMPARE_BYTES:
                warnings.warn(
                    f"Each call compares {size_bytes >> 20} MB of weights with a copy, since they "
                    "share memory with a file, an array or another tensor. To save that time, run "
                    "`for x in model.parameters(): x.data = x.data.clone()` first.",
                    stacklevel=1,
                )
        return sets[key]

    def _build(self, call: _Call) -> _Built:
        numbers = [torch.tensor(x, dtype=torch.float32, device="cpu") for x in call.numbers]
        fed = [in_memory_order(call.tensors[n].detach(), order) for n, order in self._fed.items()]
        examples = (*(x.clone(memory_format=torch.contiguous_format) for x in fed), *numbers)
        # Other weights or floats leave the loops as they were, so the earlier search serves.
        shapes = [] if any(self._varying) else [x.shape for x in examples]
        sizes = *shapes, *(x for x in call.fixed if not isinstance(x, float))
        options = {**self._options, "trials": 0} if sizes in self._searched else self._options
        with scratch_folder() as folder:
            module, path = _FedModule(self._split, call, self._fed).eval(), folder / "model.ct"
            with torch.random.fork_rng(devices=[]):
                self._tune(module, path, examples, options)
            self._searched.add(sizes)
            model = load(path)
        taken = [x.shape for x in model.get_inputs()]
        return _Built(model, repr(call.fixed), taken, [x.shape for x in examples])

    def _tune(
        self, module: _FedModule, path: Path, examples: Sequence[Any], options: Mapping[str, Any]
    ) -> None:
        for is_generous in (True, False) if any(self._varying) else ():
            shapes = SuggestedShapes(
                (f"tensors_{number}", dynamic_sizes.ranges_around(x.shape, axes, is_generous))
                for number, (x, axes) in enumerate(zip(examples, self._varying, strict=False))
            )
            try:
                with warnings.catch_warnings():  # Other sizes get a model when they come.
                    warnings.filterwarnings("ignore", ".* It is tuned for ")
                    tune(module, path, example_inputs=examples, shapes=shapes, **options)
                return
            except (MismatchError, ModelError, UsageError) as error:
                refusal = str(error)
        tune(module, path, example_inputs=examples, **options)
        if any(self._varying):
            warnings.warn(f"This graph is tuned anew for each shape. {refusal}", stacklevel=1)
            self._varying = []


class _FedModule(torch.nn.Module):
    """Takes the tensors that vary, and changes none. Inputs and outputs are in memory order."""

    def __init__(self, split: SplitGraph, call: _Call, fed: Mapping[int, Order]) -> None:
        super().__init__()
        self._split = split
        self._fed = fed
        self._count = len(call.tensors)
        self._fixed = call.fixed
        for place, tensor in enumerate(call.tensors):
            if place not in fed:
                # A copy, since the exporter lends what it is given to NumPy for good.
                self.register_buffer(f"weight{place}", tensor.detach().clone())

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given = {
            place: from_memory_order(x.clone() if place in self._split.changed else x, order)
            for x, (place, order) in zip(tensors, self._fed.items(), strict=False)
        }
        inputs = (given.get(n, getattr(self, f"weight{n}", None)) for n in range(self._count))
        results = self._split.tensors(*inputs, *tensors[len(given) :], *self._fixed)
        return tuple(map(in_memory_order, results, self._split.orders))


def _device_of(arguments: Sequence[Any]) -> str:
    tensors = [x for x in arguments if torch.is_tensor(x)]
    for x in tensors:
        is_plain = type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided
        if not is_plain or x.is_nested or x.is_neg():
            raise ModelError("It takes a tensor that is not a plain array of numbers.")
    devices = {str(x.device) for x in tensors}
    if others := sorted(devices - {"cpu", "cuda:0"}):
        raise UsageError(
            f"crosstune takes tensors on the CPU or on cuda:0, not on {others[0]}. "
            "CUDA_VISIBLE_DEVICES chooses which GPU that is."
        )
    return "cuda:0" if "cuda:0" in devices else "cpu"


def _is_weight(value: Any) -> bool:
    return isinstance(value, torch.nn.Parameter) or hasattr(value, "_dynamo_static_input_type")


def _replaces(new: _Built, old: _Built) -> bool:
    return (
        new.fixed == old.fixed
        and dynamic_sizes.takes(new.taken, new.examples, old.examples)
        and dynamic_sizes.includes(new.taken, old.taken)
    )


def _result(value: Any, device: torch.device, order: Order) -> torch.Tensor:
    tensor = as_tensor(value) if isinstance(value, np.ndarray) else value
    return from_memory_order(tensor.to(device), order)
