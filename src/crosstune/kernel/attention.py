"""Attention, which is one operator with fields, and what it computes in NumPy.

    softmax(prologue(scale * q @ k^T)) @ v

A bias, a mask or a cap on the scores is a step of the prologue.

| Inputs       | Without a cache | With one                                                |
|--------------|-----------------|---------------------------------------------------------|
| q            | [..., Q, D]     | [M, H, G, D]: tokens, heads, and queries that share one |
| k            | [..., T, D]     | [M, H, D]                                               |
| v            | [..., T, E]     | [M, H, D]                                               |
| the next     | the prologue's  | the cache, and maybe cos [M, D] and sin [M, D]          |

Its attributes are `scale` and `past`, and are left out where they have their defaults. With a
`past`, k and v go into the cache after that many tokens, and each token attends to those up to
itself. `kernel.decoding` has the cache's layout.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from crosstune.arrays import Array
from crosstune.kernel.decoding import CACHE, pages_of, rotated
from crosstune.kernel.steps import evaluate
from crosstune.kernel.types import Kernel
from crosstune.rounding import rounded


class AttentionFields(NamedTuple):
    """What one attention differs from another in. A sketch takes only those that it implements."""

    scale: float = 1.0
    past: int | None = None  # If there is one, the attention is causal and has a cache.
    has_rope: bool = False  # Whether q and k are rotated first, by the angles after the cache.


def attention_fields(kernel: Kernel) -> AttentionFields | None:
    """Returns None for a kernel of another operator."""
    if kernel.op != "attention":
        return None
    attrs: dict[str, Any] = dict(kernel.attrs)
    has_rope = kernel.has_cache and len(kernel.inputs) > CACHE + 1
    return AttentionFields(attrs.get("scale", 1.0), attrs.get("past"), has_rope)


def is_plain_attention(kernel: Kernel) -> bool:
    """Whether it is an attention whose fields all have their defaults."""
    return attention_fields(kernel) == AttentionFields()


def attend(kernel: Kernel, inputs: Sequence[Array]) -> Array:
    (q, k, v), fields = inputs[:3], attention_fields(kernel)
    assert fields
    if fields.has_rope:
        q = rotated(q, *(x[:, None, None] for x in inputs[CACHE + 1 :]))
        k = rotated(k, *(x[:, None] for x in inputs[CACHE + 1 :]))
    if fields.past is not None:
        q, dtype = q.transpose(1, 2, 0, 3), kernel.inputs[CACHE].dtype
        k, v = (
            _appended(pages, fields.past, rounded(new, dtype))
            for pages, new in zip(pages_of(inputs[CACHE]), (k, v), strict=True)
        )
    scores = evaluate(kernel.prologue, inputs, q @ k.swapaxes(-1, -2) * np.float32(fields.scale))
    if fields.past is not None:
        is_visible = np.tri(q.shape[-2], k.shape[-2], fields.past, bool)
        scores = np.where(is_visible, scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    result = np.asarray(rounded(weights, kernel.precision) / weights.sum(-1, keepdims=True) @ v)
    return result if fields.past is None else result.transpose(2, 0, 1, 3)


def _appended(pages: Array, past: int, new: Array) -> Array:
    """Returns a cache's first `past` keys or values and then the new ones, as [H, 1, T, D]."""
    earlier = pages.reshape(len(pages), -1, new.shape[-1])[:, :past]
    return np.hstack([earlier, new.swapaxes(0, 1)])[:, None]
