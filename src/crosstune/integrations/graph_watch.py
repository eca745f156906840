"""Runs a graph from Dynamo once, to see its values' types, which share memory, and which change.

Dynamo makes another graph for arguments with other strides, so what is seen holds at every call.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.fx import GraphModule, Interpreter, Node
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from crosstune.errors import ModelError
from crosstune.integrations.memory_order import Order, is_dense, order_of, span_of

# Their results depend on where their input lies in its memory, which a tuned model does not keep.
_READ_MEMORY = frozenset(("as_strided", "as_strided_", "stride", "storage_offset", "data_ptr"))


@dataclass
class Observed:
    types: dict[Node, Any] = field(default_factory=dict)  # A tensor's dtype, or else its class.
    devices: dict[Node, torch.device] = field(default_factory=dict)
    orders: dict[Node, Order] = field(default_factory=dict)  # Of the tensors without gaps.
    # For a node that gives a tensor which is there already, as `relu_` does: the first to give it.
    repeats: dict[Node, Node] = field(default_factory=dict)
    owners: dict[Node, Node] = field(default_factory=dict)  # The first to give a tensor's memory.
    views: set[Node] = field(default_factory=set)  # They give only memory that is there already.
    written: set[Node] = field(default_factory=set)  # Owners whose memory is changed in place.
    reshaped: set[Node] = field(default_factory=set)  # Their shape is changed in place.

    def first(self, node: Node) -> Node:
        return self.repeats.get(node, node)


def observe(module: GraphModule, arguments: Sequence[Any]) -> Observed:
    """Changes no argument. Raises ModelError if the graph does what a tuned model cannot."""
    for node in module.graph.nodes:
        if (name := getattr(node.target, "__name__", node.target)) in _READ_MEMORY:
            raise ModelError(f"It calls {name}, which depends on how its input is stored.")
    grad_is_enabled, watcher = torch.is_grad_enabled(), _Watcher(module)
    # Tensors that are made in inference mode do not count the writes to them.
    with torch.inference_mode(False), torch.set_grad_enabled(grad_is_enabled):
        copies = [_copy(x) if torch.is_tensor(x) else x for x in arguments]
        random_state = torch.get_rng_state()
        watcher.run(*copies)
        if torch.is_grad_enabled() != grad_is_enabled:
            raise ModelError("It turns gradients on or off for the code after it.")
    if not torch.equal(random_state, torch.get_rng_state()):
        raise ModelError("It draws random numbers.")
    if any(node.op == "placeholder" for node in watcher.seen.reshaped):
        raise ModelError("It changes the shape of an input in place.")
    return watcher.seen


def _copy(x: torch.Tensor) -> torch.Tensor:
    """With the same strides, which decide whether `reshape` and others give a view."""
    x = x.detach()
    if is_dense(x):
        return x.clone()
    return x.as_strided((span_of(x),), (1,)).clone().as_strided(x.shape, x.stride())


def _tensors(value: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(value) if torch.is_tensor(x)]


def _version(x: torch.Tensor) -> int:
    return 0 if x.is_inference() else x._version


def _place(x: torch.Tensor) -> tuple[object, ...]:
    return id(x.untyped_storage()), x.storage_offset(), x.shape, x.stride()


class _Watcher(Interpreter):
    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.seen = Observed()
        self._firsts = WeakIdKeyDictionary()  # From a tensor to the first node that gave it.
        self._owners: WeakKeyDictionary[torch.UntypedStorage, Node] = WeakKeyDictionary()

    def run_node(self, n: Node) -> Any:
        inputs = _tensors([self.env[x] for x in n.all_input_nodes])
        before = [(_version(x), _place(x), self._owners.get(x.untyped_storage())) for x in inputs]
        value = super().run_node(n)
        for x, (version, place, owner) in zip(inputs, before, strict=True):
            if _place(x) != place and x in self._firsts:
                self.seen.reshaped.add(self._firsts[x])
            elif _version(x) != version and owner:
                self.seen.written.add(owner)
        self._note(n, value)
        return value

    def _note(self, node: Node, value: Any) -> None:
        seen, tensors = self.seen, _tensors(value)
        seen.types[node] = value.dtype if torch.is_tensor(value) else type(value)
        if node.op == "get_attr" or (
            tensors and all(x.untyped_storage() in self._owners for x in tensors)
        ):
            seen.views.add(node)
        if not torch.is_tensor(value):
            return
        seen.devices[node] = value.device
        seen.owners[node] = self._owners.setdefault(value.untyped_storage(), node)
        if (first := self._firsts.setdefault(value, node)) is not node:
            seen.repeats[node] = first
        if is_dense(value):
            seen.orders[node] = order_of(value)
