"""Joint kernel and hardware features, as described by Verma et al. (arXiv 2304.05430).

The device's, the kernel's and the derived features' tokens each attend to all three and to the
primitives, twice over. The head reads those three tokens. No weight belongs to one device, so the
model scores a device that it has not seen from its properties, each held within the range of
the devices that it has seen: a few devices are too few to extrapolate from.
"""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, silu

from crosstune.learn.layers import Dense, uniform
from crosstune.learn.model import Floats
from crosstune.learn.models.context import SUMMARY_WIDTH, TOKENS, ContextTrunk
from crosstune.learn.models.neural import (
    Head,
    NeuralCostModel,
    Recipe,
    ScoreNet,
    TrunkOutput,
    in_batches,
)
from crosstune.records.types import Device, Features

_WIDTH, _HEADS, _LAYERS = 32, 4, 2
_HEAD_WIDTH = 64


class _Attention(nn.Module):
    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self.query, self.key, self.value, self.merge, self.feed = (
            Dense(generator, _WIDTH, _WIDTH) for _ in range(5)
        )

    def forward(self, tokens: Tensor, primitives: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        """The new tokens, and the attention as [candidate, head, token, row]."""
        normal = layer_norm(tokens, (_WIDTH,))
        rows = torch.cat([normal, primitives], 1)
        query, key, value = (
            x.unflatten(2, (_HEADS, -1)).transpose(1, 2)
            for x in (self.query(normal), self.key(rows), self.value(rows))
        )
        logits = query @ key.mT / math.sqrt(_WIDTH / _HEADS)
        attention = logits.masked_fill(~present[:, None, None], -torch.inf).softmax(-1)
        tokens = tokens + self.merge((attention @ value).transpose(1, 2).flatten(2))
        return tokens + silu(self.feed(tokens)), attention


class JointTrunk(ContextTrunk):
    linked = ("mix_first", "mix_second", "derived_token")

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__(generator, _WIDTH)
        self.roles = uniform(generator, 0.5, TOKENS, _WIDTH)
        self.layers = nn.ModuleList(_Attention(generator) for _ in range(_LAYERS))

    def register_devices(self, devices: Iterable[Device]) -> None:
        self.clamp_devices(devices)

    def attend(self, candidates: Sequence[Features]) -> tuple[Tensor, Tensor]:
        """The trunk's output, and the attention that each head pays to each of the three tokens."""
        rows, present, summary = self.sequences(candidates)
        tokens, paid = rows[:, :TOKENS] + self.roles, []
        primitives = layer_norm(rows[:, TOKENS:], (_WIDTH,))
        for layer in self.layers:
            tokens, attention = layer(tokens, primitives, present)
            paid.append(attention[..., :TOKENS].flatten(1))
        return torch.cat([tokens.flatten(1), summary], 1), torch.cat(paid, 1)

    def forward(self, candidates: Sequence[Features]) -> TrunkOutput:
        return TrunkOutput.pooled(self.attend(candidates)[0])


def _network(generator: torch.Generator) -> ScoreNet:
    head = Head(generator, (TOKENS * _WIDTH + SUMMARY_WIDTH, _HEAD_WIDTH), silu, gain=0.0)
    return ScoreNet(JointTrunk(generator), head)


def joint(seed: int = 0) -> NeuralCostModel:
    return NeuralCostModel("joint", _network, Recipe(), seed, use_estimate=True)


def attention(model: NeuralCostModel, candidates: Sequence[Features]) -> Floats:
    """For each candidate, what a `joint` model pays to its device, kernel and derived features."""
    trunk = model.network.trunk
    assert isinstance(trunk, JointTrunk)
    return in_batches(lambda part: trunk.attend(part)[1], candidates)
