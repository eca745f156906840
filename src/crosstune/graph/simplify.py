"""Rewrites that leave less to do at run time."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from crosstune.arrays import Array
from crosstune.graph import ops
from crosstune.graph.exactness import exact_nodes
from crosstune.graph.nodes import VIEWS, Graph, Node, has_weights, is_float_product
from crosstune.sizes import is_variable

New = Mapping[Node, Node]

_DEEPEST_PRODUCT, _DEPTH_BLOCK = 1 << 14, 1 << 12


def simplify(graph: Graph) -> Graph:
    products = _fold_affine, _scale_products, _merge_projections, _late_guards, _split_depths
    for rewrite in (_reciprocals, _gelus, *products, _exact_convolutions):
        graph = rewrite(graph)
    return graph


def _reciprocals(graph: Graph) -> Graph:
    """Dividing many values by one becomes multiplying by its reciprocal."""
    exact = exact_nodes(graph, through_products=True)

    def rule(node: Node, new: New) -> Node | None:
        if node.op != "divide" or node.dtype != "float32" or node in exact:
            return None
        x, divisor = (new[arg] for arg in node.args)
        if divisor.op == "const":
            size = np.abs(divisor.attrs["value"])
            if not ((size > 1e-30) & (size < 1e30)).all():
                return None
        elif divisor.op != "sqrt" or divisor.size == node.size:
            return None  # The reciprocal of anything but a root might overflow.
        return ops.elementwise("multiply", x, ops.elementwise("divide", 1, divisor))

    return graph.rewrite(rule)


def _is(node: Node, op: str, constant: float) -> bool:
    value = node.args[1].scalar if node.op == op else None
    return value is not None and math.isclose(value, constant, rel_tol=1e-6)


def _gelus(graph: Graph) -> Graph:
    """Finds x * (erf(x / sqrt 2) + 1) * 0.5, with its factors in any order."""

    def factors(node: Node) -> list[Node]:
        inner = (
            arg.args if arg.op == "multiply" and graph.only_user(arg) else [arg]
            for arg in node.args
        )
        return [factor for part in inner for factor in part]

    def rule(node: Node, new: New) -> Node | None:
        found = factors(node) if node.op == "multiply" else []
        if len(found) != 3 or not any(factor.scalar == 0.5 for factor in found):
            return None
        for factor in found:
            if _is(factor, "add", 1) and factor.args[0].op == "erf":
                (scaled,) = factor.args[0].args
                by_root = _is(scaled, "multiply", math.sqrt(0.5)) or _is(
                    scaled, "divide", math.sqrt(2)
                )
                if by_root and scaled.args[0] in found:
                    return ops.elementwise("gelu", new[scaled.args[0]])
        return None

    return graph.rewrite(rule)


def _channel_constant(node: Node | None) -> Array | None:
    """The finite constant that a node adds or multiplies by, if it varies only by channel."""
    if node is None or node.op not in ("add", "multiply") or node.args[1].op != "const":
        return None
    value = node.args[1].attrs["value"]
    per_channel = math.prod(value.shape[:-1]) == 1 and node.shape == node.args[0].shape
    return value.reshape(-1) if per_channel and np.isfinite(value).all() else None


def _fold_affine(graph: Graph) -> Graph:
    """Folds batch norms, scales and biases into the layer before: new weights and one bias."""
    exact = exact_nodes(graph, through_products=False)

    def rule(node: Node, new: New) -> Node | None:
        if node in exact or _channel_constant(graph.only_user(node)) is not None:
            return None  # The chain's last link folds all of it.
        scale, shift, layer = np.ones(1, np.float32), np.zeros(1, np.float32), node
        while (value := _channel_constant(layer)) is not None and graph.only_user(layer.args[0]):
            if layer.op == "add":
                shift = shift + scale * value
            else:
                scale = scale * value
            layer = layer.args[0]
        if layer is node or not (has_weights(layer) and is_float_product(layer)):
            return None
        x, weight = new[layer].args
        if (scale != 1).any():
            weight = ops.const(weight.attrs["value"] * scale)
        folded = layer.with_args([x, weight])
        return ops.elementwise("add", folded, ops.const(shift)) if shift.any() else folded

    return graph.rewrite(rule)


def _scale_products(graph: Graph) -> Graph:
    """Moves the scaling of queries or keys after their product, where it fuses."""
    exact = exact_nodes(graph, through_products=False)

    def unscaled(node: Node, new: New) -> tuple[Node, float]:
        if graph.only_user(node) and node.op in VIEWS:
            inner, scale = unscaled(node.args[0], new)
            return node.with_args([inner]) if scale != 1 else new[node], scale
        scale = node.args[1].scalar or 0 if graph.only_user(node) and node.op == "multiply" else 0
        return (new[node.args[0]], scale) if 1e-3 < scale < 1 else (new[node], 1)

    def rule(node: Node, new: New) -> Node | None:
        if node.op != "matmul" or has_weights(node) or node in exact or node.dtype != "float32":
            return None
        (a, a_scale), (b, b_scale) = (unscaled(arg, new) for arg in node.args)
        scale = a_scale * b_scale
        return None if scale == 1 else ops.elementwise("multiply", node.with_args([a, b]), scale)

    return graph.rewrite(rule)


def _exact_convolutions(graph: Graph) -> Graph:
    """Marks those that may not be Winograd's, which turns a sum of zeros into a small number."""
    exact = exact_nodes(graph, through_products=False)

    def rule(node: Node, new: New) -> Node | None:
        if node.op != "conv" or node not in exact or not is_float_product(node):
            return None
        args = tuple(new[arg] for arg in node.args)
        return replace(node, args=args, attrs={**node.attrs, "exact": 1})

    return graph.rewrite(rule)


def _late_guards(graph: Graph) -> Graph:
    """PyTorch zeroes the NaN weights of a query that may see nothing, which would split attention.

    A softmax's row is NaN throughout or nowhere, so the same can be done to the product's rows.
    """

    def rule(node: Node, new: New) -> Node | None:
        if node.op != "matmul" or node.args[0].op != "where":
            return None
        test, fill, weights = node.args[0].args
        by_rows = weights.op == "softmax" and weights.attrs["axes"] == (len(weights.shape) - 1,)
        if not (
            by_rows and fill.scalar == 0 and (test.op, test.args) == ("not_equal", (weights,) * 2)
        ):
            return None
        product = node.with_args([new[weights], new[node.args[1]]])
        return ops.elementwise("where", ops.elementwise("not_equal", product, product), 0, product)

    return graph.rewrite(rule)


def _split_depths(graph: Graph) -> Graph:
    """A product keeps one float32 total for each result, which a very long sum would wear out.

    A depth that varies, and an attention's keys, are summed in blocks by the kernel itself.
    """

    def rule(node: Node, new: New) -> Node | None:
        depth = node.args[0].shape[-1] if node.op == "matmul" else 0
        if is_variable(depth) or depth <= _DEEPEST_PRODUCT:
            return None
        # Attention's scores would have to be stored, and sums of integers are exact.
        if node.args[0].op == "softmax" or node.dtype != "float32":
            return None
        a, b = (new[arg] for arg in node.args)
        left, right = len(a.shape) - 1, len(b.shape) - 2

        def product(part: range) -> Node:
            return ops.matmul(ops.sliced(a, left, part), ops.sliced(b, right, part))

        if has_weights(node):  # Each part's are packed, and its epilogue adds the earlier ones.
            starts = range(0, depth, _DEPTH_BLOCK)
            parts = [product(range(depth)[at : at + _DEPTH_BLOCK]) for at in starts]
        else:
            count, rest = divmod(depth, _DEPTH_BLOCK)
            whole, batch = range(depth - rest), a.shape[:-2]
            x = ops.reshape(ops.sliced(a, left, whole), (*a.shape[:-1], count, _DEPTH_BLOCK))
            y = ops.reshape(ops.sliced(b, right, whole), (*batch, count, _DEPTH_BLOCK, b.shape[-1]))
            blocks = ops.matmul(ops.transpose(x, [*range(right), left, right, left + 1]), y)
            parts = [ops.reshape(ops.reduce("sum", blocks, [right]), node.shape)]
            parts += [product(range(whole.stop, depth))] if rest else []
        return functools.reduce(functools.partial(ops.elementwise, "add"), parts)

    return graph.rewrite(rule)


def _merge_projections(graph: Graph) -> Graph:
    """Dense layers on one input, such as Q, K and V, become slices of a single wider one."""
    families: dict[Node, list[tuple[Node, Node, Array]]] = {}
    for layer in graph.nodes:
        if layer.op == "matmul" and has_weights(layer) and is_float_product(layer):
            end, bias = layer, np.zeros(1, np.float32)
            user = graph.only_user(layer)
            if user and user.op == "add" and (value := _channel_constant(user)) is not None:
                end, bias = user, value
            # One that goes on into an activation or an output is better left to fuse with that.
            if end not in graph.outputs and all(user.op in VIEWS for user in graph.users[end]):
                families.setdefault(layer.args[0], []).append((layer, end, bias))
    members = {end: x for x, family in families.items() if len(family) > 1 for _, end, _ in family}
    slices: dict[Node, Node] = {}

    def rule(node: Node, new: New) -> Node | None:
        if node in members and node not in slices:
            family = families[members[node]]
            weights = ops.concat([layer.args[1] for layer, _, _ in family], 1)
            biases = [np.broadcast_to(bias, end.shape[-1:]) for _, end, bias in family]
            product = ops.matmul(new[members[node]], weights)
            merged, start = ops.elementwise("add", product, ops.const(np.concatenate(biases))), 0
            for _, end, _ in family:
                columns = range(start, start + end.shape[-1])
                slices[end], start = ops.sliced(merged, len(end.shape) - 1, columns), columns.stop
        return slices.get(node)

    return graph.rewrite(rule)
