"""TLP and MTL-TLP (arXiv 2211.03578), which read schedule primitives alone.

    each row ─▶ 64 ─▶ 128 ─▶ 256 ─▶ 256 ─▶ 8-head attention ─▶ two residual layers ─┐
                                 score ◀─ sum over rows ◀─ 1 ◀─ 64 ◀─ 128 ◀─ 256 ◀──┘

A row is a one-hot of the primitive's kind, then its raw numbers and a token for each name. The
sequence is cropped or padded with zeros to 25 rows on a CPU and 40 on a GPU, and nothing is masked.
MTL-TLP gives each device its own head.
"""

import functools
import itertools
import zlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import relu, scaled_dot_product_attention

from crosstune.learn.features import KINDS
from crosstune.learn.layers import TORCH_GAIN, Dense
from crosstune.learn.model import Floats
from crosstune.learn.models.neural import (
    PUBLISHED,
    Head,
    NeuralCostModel,
    Recipe,
    ScoreNet,
    Trunk,
    TrunkOutput,
)
from crosstune.records.types import Features, Primitive

_CPU_ROWS, _GPU_ROWS = 25, 40
_VALUES = 11  # The columns of a row after its one-hot.
_TOKENS = 61  # Names are hashed to this many, since no vocabulary is known in advance.
ENCODER_WIDTHS = (64, 128, 256, 256)
WIDTH, _HEADS = 256, 8
HEAD_WIDTHS = (WIDTH, 256, 128, 64)
_RECIPE = replace(PUBLISHED, batch=64)  # A search has too few records for more.


@functools.lru_cache(maxsize=1 << 16)
def row(primitive: Primitive | None) -> Floats:
    """None is padding."""
    values = np.zeros(len(KINDS) + _VALUES, np.float32)
    if primitive:
        kind, numbers, names = primitive
        values[KINDS.index(kind if kind in KINDS else "other")] = 1
        tokens = (1 + zlib.crc32(name.encode()) % _TOKENS for name in names)
        kept = [*numbers, *tokens][:_VALUES]
        values[len(KINDS) :][: len(kept)] = kept
    return values


class TlpLayers(nn.Module):
    """From the first layer's output to the head's input."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        dense = functools.partial(Dense, generator, gain=TORCH_GAIN)
        self.encoder = nn.ModuleList(dense(a, b) for a, b in itertools.pairwise(ENCODER_WIDTHS))
        self.project, self.merge = dense(WIDTH, 3 * WIDTH), dense(WIDTH, WIDTH)
        self.residuals = nn.ModuleList(dense(WIDTH, WIDTH) for _ in range(2))

    def forward(self, distinct: Tensor, places: Tensor, counts: Tensor) -> Tensor:
        """Row `places[i, j]` of `distinct` stands `counts[i, j]` times in candidate i.

        Most rows recur within a batch, and this spares about half of the arithmetic.
        """
        for layer in self.encoder:
            distinct = relu(layer(distinct))

        def spread(values: Tensor) -> Tensor:
            return values.index_select(0, places.flatten()).view(*places.shape, -1)

        parts = self.project(distinct).chunk(3, dim=1)
        query, key, value = (spread(x).unflatten(2, (_HEADS, -1)).transpose(1, 2) for x in parts)
        mixed = scaled_dot_product_attention(query, key, value, counts.log()[:, None, None])
        rows: Tensor = spread(distinct) + self.merge(mixed.transpose(1, 2).flatten(2))
        for layer in self.residuals:
            rows = rows + relu(layer(rows))
        return rows


class TlpTrunk(Trunk):
    linked = ("layers.residuals.0", "layers.residuals.1")

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self.first = Dense(generator, len(KINDS) + _VALUES, ENCODER_WIDTHS[0], TORCH_GAIN)
        self.layers = TlpLayers(generator)

    def forward(self, candidates: Sequence[Features]) -> TrunkOutput:
        limits = [_GPU_ROWS if c.device.kind == "gpu" else _CPU_ROWS for c in candidates]
        sequences = [c.primitives[:limit] for c, limit in zip(candidates, limits, strict=True)]
        numbers: dict[Primitive | None, int] = {None: 0}
        places = np.zeros((len(candidates), 1 + max(map(len, sequences))), np.int64)
        counts = np.zeros(places.shape, np.float32)
        for at, (sequence, limit) in enumerate(zip(sequences, limits, strict=True)):
            places[at, : len(sequence)] = [numbers.setdefault(p, len(numbers)) for p in sequence]
            counts[at, : len(sequence) + 1] = [*[1] * len(sequence), limit - len(sequence)]
        distinct = relu(self.first(torch.from_numpy(np.stack([row(p) for p in numbers]))))
        weights = torch.from_numpy(counts)
        return TrunkOutput(self.layers(distinct, torch.from_numpy(places), weights), weights)


def _network(generator: torch.Generator) -> ScoreNet:
    return ScoreNet(TlpTrunk(generator), Head(generator, HEAD_WIDTHS, relu, TORCH_GAIN))


def tlp(seed: int = 0, recipe: Recipe = _RECIPE, *, use_estimate: bool = False) -> NeuralCostModel:
    return NeuralCostModel("tlp", _network, recipe, seed, use_estimate=use_estimate)


def mtl_tlp(seed: int = 0) -> NeuralCostModel:
    return NeuralCostModel("mtl-tlp", _network, _RECIPE, seed, head_per_device=True)
