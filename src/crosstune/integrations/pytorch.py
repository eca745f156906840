"""`torch.compile(model, backend="crosstune")`, for inference.

Dynamo hands over a graph whose arguments include the weights, and sizes that may vary. A tuned
model has both built in, so there is one for each set of them.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from crosstune.errors import UsageError
from crosstune.files import scratch_folder
from crosstune.runtime.model import load
from crosstune.tuning.tune import tune

__all__ = ["backend"]

_OPTIONS = ("budget_s", "trials", "threads", "seed", "cost_model", "learn")
_USUAL_BUDGET_S = 60.0

Forward = Callable[..., Sequence[Any]]


def _is_weight(value: Any) -> bool:
    return isinstance(value, torch.nn.Parameter) or hasattr(value, "_dynamo_static_input_type")


class _FedModule(torch.nn.Module):
    """Takes only the tensors that vary, and returns only tensors."""

    def __init__(self, graph: Forward, arguments: Sequence[Any], fed: Sequence[int]) -> None:
        super().__init__()
        self._forward, self._fed, self._arguments = [graph], fed, list(arguments)
        for place, value in enumerate(arguments):
            if torch.is_tensor(value):
                self._arguments[place] = None
                if place not in fed:
                    self.register_buffer(f"weight{place}", value.detach())

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given = dict(zip(self._fed, tensors, strict=True))
        arguments = (
            given.get(place, getattr(self, f"weight{place}", value))
            for place, value in enumerate(self._arguments)
        )
        return tuple(filter(torch.is_tensor, self._forward[0](*arguments)))


def _tuned(graph: Forward, arguments: Sequence[Any], fed: Sequence[int], options: Any) -> Forward:
    with scratch_folder() as folder:
        examples = tuple(arguments[place].detach().clone() for place in fed)
        module, path = _FedModule(graph, arguments, fed).eval(), Path(folder, "model.ct")
        tune(module, path, example_inputs=examples, **{"budget_s": _USUAL_BUDGET_S, **options})
        model = load(path)
    names = [spec.name for spec in model.get_inputs()]
    others = {n: x for n, x in enumerate(graph(*arguments)) if not torch.is_tensor(x)}

    def call(*arguments: Any) -> list[Any]:
        arrays = (arguments[place].detach().numpy() for place in fed)
        outputs: list[Any] = model.run(None, dict(zip(names, arrays, strict=True)))
        outputs = list(map(torch.from_numpy, outputs))
        for place, value in others.items():
            outputs.insert(place, value)
        return outputs

    return call


def backend(
    graph: torch.fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Forward:
    if unknown := sorted(set(options or ()) - set(_OPTIONS)):
        raise UsageError(f"Unknown options {unknown}. Use some of {', '.join(_OPTIONS)}.")
    tensors = [place for place, value in enumerate(examples) if torch.is_tensor(value)]
    weights = [place for place in tensors if _is_weight(examples[place])]
    fed = [place for place in tensors if place not in weights]
    # The weights are held, so that no other tensor comes to have their identity.
    kept: dict[Hashable, tuple[Forward, list[Any], list[int]]] = {}

    def call(*arguments: Any) -> Sequence[Any]:
        if torch.is_grad_enabled() and any(arguments[n].requires_grad for n in tensors):
            raise UsageError("crosstune computes no gradients. Forward it under torch.no_grad().")
        held = [arguments[place] for place in weights]
        versions = [0 if weight.is_inference() else weight._version for weight in held]
        key = tuple(
            id(x) if n in weights else x.shape if n in fed else x for n, x in enumerate(arguments)
        )
        if key not in kept or kept[key][2] != versions:
            if any(arguments[place].device.type != "cpu" for place in tensors):
                raise UsageError("The crosstune back end takes tensors on the CPU.")
            if not fed:  # It computes only constants.
                return graph(*arguments)  # type: ignore[no-any-return]
            kept[key] = _tuned(graph.forward, arguments, fed, options or {}), held, versions
        return kept[key][0](*arguments)

    return call
