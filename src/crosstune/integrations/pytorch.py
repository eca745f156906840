"""`torch.compile(model, backend="crosstune")`, for inference.

A call gives what eager mode gives. Whatever cannot be compiled runs in PyTorch.
"""

from __future__ import annotations

import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from crosstune.dtypes import PRECISIONS
from crosstune.errors import CrosstuneError, UsageError
from crosstune.integrations.graph_split import Forward
from crosstune.integrations.tuned_graph import TunedGraph
from crosstune.runtime.cpu import checked_threads
from crosstune.tuning.budget import Budget
from crosstune.tuning.settings import Settings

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
    """`mode` chooses among the settings of PyTorch's own compiler, and has no effect here."""
    options = {"budget_s": _USUAL_BUDGET_S, **(options or {})}
    _check_options(options)
    compiled = _CompiledGraph(graph, options)
    return lambda *arguments: compiled.run(arguments)


def _check_options(options: Mapping[str, Any]) -> None:
    """A mistake in them is raised here, as a refusal from `tune` only sends a graph to PyTorch."""
    if unknown := sorted(set(options) - set(_OPTIONS)):
        raise UsageError(f"Unknown options {unknown}. Use some of {', '.join(_OPTIONS)}.")
    settings = Settings(**{"given_budget_s" if x == "budget_s" else x: options[x] for x in options})
    Budget(settings.budget_s, time.monotonic())
    if settings.threads is not None:
        checked_threads(settings.threads)
    if settings.precision not in (None, *PRECISIONS):
        known = ", ".join(PRECISIONS)
        raise UsageError(f"Unknown precision {settings.precision!r}. Use one of {known}.")


def _records_gradients(graph: torch.fx.GraphModule) -> bool:
    nodes = (x for x in graph.graph.nodes if x.op != "placeholder")
    values = tree_leaves([node.meta.get("example_value") for node in nodes])
    return any(torch.is_tensor(x) and x.grad_fn is not None for x in values)


class _CompiledGraph:
    def __init__(self, graph: torch.fx.GraphModule, options: Mapping[str, Any]) -> None:
        self._graph = graph
        self._options = options
        self._tuned: TunedGraph | None = None
        self._may_build = True  # Until something has been refused.

    def run(self, arguments: Sequence[Any]) -> Sequence[Any]:
        refusal = None
        try:
            if (outputs := self._run_tuned(arguments)) is not None:
                return outputs
        except Exception as error:  # PyTorch can still give the right result, whatever failed.
            refusal = str(error) if isinstance(error, CrosstuneError) else repr(error)
        # If the arguments were at fault, PyTorch raises its own error, and later ones may compile.
        results: Sequence[Any] = self._graph(*arguments)
        if refusal and self._may_build:
            self._may_build = False
            warnings.warn(f"This graph runs in PyTorch. {refusal}", stacklevel=1)
        return results

    def _run_tuned(self, arguments: Sequence[Any]) -> Sequence[Any] | None:
        if not self._tuned and self._may_build:
            # Dynamo makes another graph for a call with gradients off.
            if _records_gradients(self._graph):
                raise UsageError("crosstune computes no gradients. Call it under torch.no_grad().")
            with torch.random.fork_rng(devices=[]):
                self._tuned = TunedGraph(self._graph, arguments, self._options)
        return self._tuned.run(arguments, self._may_build) if self._tuned else None
