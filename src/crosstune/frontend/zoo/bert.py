"""BERT with its pooler, as the Transformers library defines it."""

import math
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import TensorProto

from crosstune.frontend.zoo.builder import GraphBuilder

_VOCABULARY = 30522
_TOKEN_TYPES = 2
_EPSILON = 1e-12
# Stronger branches make every token converge to the same vector within a few layers.
_BRANCH_GAIN = 0.5


def bert(
    shape: Sequence[int], layers: int, width: int, heads: int, positions: int
) -> onnx.ModelProto:
    batch, tokens = shape
    net = GraphBuilder("bert")
    ids, mask, types = (
        net.input(name, shape, TensorProto.INT64)
        for name in ("input_ids", "attention_mask", "token_type_ids")
    )

    def embed(rows: int, indices: str, std: float) -> str:
        return net.node("Gather", net.weight(net.random((rows, width), std)), indices)

    x = net.node("Add", embed(_VOCABULARY, ids, 1.0), embed(_TOKEN_TYPES, types, 0.3))
    places = net.integers(np.arange(tokens if isinstance(tokens, int) else positions)[None])
    if not isinstance(tokens, int):
        length = net.node("Shape", ids, start=1)
        places = net.node("Slice", places, net.integers([0]), length, net.integers([1]))
    x = net.node("Add", x, embed(positions, places, 0.5))
    x = net.layer_norm(x, width, _EPSILON)
    penalty = mask_penalty(net, mask)
    for _ in range(layers):
        x = encoder_layer(net, x, penalty, width, heads)
    first = net.node("Gather", x, net.integers(0), axis=1)
    pooled = net.node("Tanh", net.gemm(first, width, width))
    return net.finish(
        {
            "last_hidden_state": (x, (batch, tokens, width)),
            "pooler_output": (pooled, (batch, width)),
        }
    )


def encoder_layer(net: GraphBuilder, x: str, penalty: str, width: int, heads: int) -> str:
    attended = _attention(net, x, penalty, width, heads)
    x = net.layer_norm(net.node("Add", attended, x), width, _EPSILON)
    hidden = net.gelu(net.linear(x, width, 4 * width))
    mixed = net.linear(hidden, 4 * width, width, _BRANCH_GAIN)
    return net.layer_norm(net.node("Add", mixed, x), width, _EPSILON)


def mask_penalty(net: GraphBuilder, mask: str) -> str:
    """Zero for a real token and the lowest float for padding, shaped [batch, 1, 1, tokens]."""
    for axis in (1, 2):
        mask = net.node("Unsqueeze", mask, net.integers([axis]))
    padding = net.node("Sub", net.scalar(1.0), net.node("Cast", mask, to=TensorProto.FLOAT))
    return net.node("Mul", padding, net.scalar(float(np.finfo(np.float32).min)))


def _attention(net: GraphBuilder, x: str, penalty: str, width: int, heads: int) -> str:
    size = width // heads

    def project(order: list[int], gain: float) -> str:
        split = net.reshape(net.linear(x, width, width, gain), (0, 0, heads, size))
        return net.node("Transpose", split, perm=order)

    # Scores of about unit size would average the values almost evenly, and hide a wrong score.
    query, key = project([0, 2, 1, 3], 1.3), project([0, 2, 3, 1], 1.3)
    value = project([0, 2, 1, 3], 1.0)
    scores = net.node("Div", net.node("MatMul", query, key), net.scalar(math.sqrt(size)))
    weights = net.node("Softmax", net.node("Add", scores, penalty), axis=3)
    context = net.node("Transpose", net.node("MatMul", weights, value), perm=[0, 2, 1, 3])
    return net.linear(net.reshape(context, (0, 0, width)), width, width, _BRANCH_GAIN)
