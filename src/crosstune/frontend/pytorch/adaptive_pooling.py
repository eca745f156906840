"""Adaptive average pooling in a form that holds at every size.

PyTorch's own form builds the window's size in, so that each size would need an export of its own.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.export import ExportedProgram

_POOLINGS = (
    torch.ops.aten.adaptive_avg_pool1d.default,
    torch.ops.aten.adaptive_avg_pool2d.default,
    torch.ops.aten.adaptive_avg_pool3d.default,
)


def with_general_pooling(program: ExportedProgram) -> ExportedProgram:
    """Rewrites the program's poolings, if one has several bins along an axis that varies."""
    for node in program.graph.nodes:
        if node.target in _POOLINGS:
            image, bins = node.args
            extents = image.meta["val"].shape[-len(bins) :]
            if set(bins) != {1} and any(isinstance(n, torch.SymInt) for n in extents):
                program = program.run_decompositions(dict.fromkeys(_POOLINGS, _pooled))
                break
    return program


def _pooled(x: torch.Tensor, bins: Sequence[int]) -> torch.Tensor:
    """Along an axis of n, bin k of c has the places from floor(k n / c) to ceil((k + 1) n / c)."""
    for axis, count in enumerate(bins, -len(bins)):
        extent = x.shape[axis]
        starts = torch.arange(count, device=x.device)[:, None] * extent
        places = torch.arange(extent, device=x.device) * count
        inside = (places + count > starts) & (places < starts + extent)
        rows = x.movedim(axis, -1).unsqueeze(-2)
        means = torch.where(inside, rows, 0).sum(-1) / inside.to(x.dtype).sum(-1)
        x = means.movedim(-1, axis)
    return x
