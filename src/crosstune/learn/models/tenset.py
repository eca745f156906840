"""TenSet's MLP (NeurIPS 2021), which reads TVM's features of the lowered program.

    each store's 164 features ─▶ 256 ─▶ 256 ─▶ sum over stores ─▶ two residual layers ─▶ score

Each feature is divided by its largest magnitude in the first batch that the model is trained on.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import relu

from crosstune.learn.layers import TORCH_GAIN, Dense
from crosstune.learn.model import Floats, Lowering
from crosstune.learn.models.neural import (
    PUBLISHED,
    Head,
    NeuralCostModel,
    Recipe,
    ScoreNet,
    Trunk,
    TrunkOutput,
)
from crosstune.records.types import STORE_FEATURES, Features

_WIDTH = 256
_RECIPE = Recipe(learning_rate=PUBLISHED.learning_rate)  # It ranks far better than by its own.


class TensetTrunk(Trunk):
    linked = ("residuals.0", "residuals.1")
    scales: Tensor

    def __init__(self, generator: torch.Generator, lowering: Lowering) -> None:
        super().__init__()
        self._lowering = lowering
        self._stores: dict[object, tuple[Floats, Floats]] = {}
        self.register_buffer("scales", torch.zeros(STORE_FEATURES))
        self.first = Dense(generator, STORE_FEATURES, _WIDTH, TORCH_GAIN)
        self.second, *residuals = (Dense(generator, _WIDTH, _WIDTH, TORCH_GAIN) for _ in range(3))
        self.residuals = nn.ModuleList(residuals)

    def register_features(self, candidates: Sequence[Features]) -> None:
        if not self.scales.any():
            largest = np.abs(np.vstack(self._lowering(candidates))).max(0, initial=1)
            self.scales = torch.from_numpy(largest)

    def _distinct_stores(self, candidates: Sequence[Features]) -> Iterator[tuple[Floats, Floats]]:
        """And how often each stands. Two thirds of an unrolled program's are repeats."""
        for candidate, rows in zip(candidates, self._lowering(candidates), strict=True):
            if (key := (candidate.group, candidate.candidate)) not in self._stores:
                counts = Counter(map(bytes, rows))
                distinct = np.frombuffer(b"".join(counts), np.float32).reshape(len(counts), -1)
                self._stores[key] = distinct, np.array([*counts.values()], np.float32)[:, None]
            yield self._stores[key]

    def forward(self, candidates: Sequence[Features]) -> TrunkOutput:
        programs, counts = zip(*self._distinct_stores(candidates), strict=True)
        stores = torch.from_numpy(np.vstack(programs)) / self.scales.clamp(min=1)
        owners = torch.repeat_interleave(torch.tensor([len(program) for program in programs]))
        encoded = relu(self.second(relu(self.first(stores)))) * torch.from_numpy(np.vstack(counts))
        hidden = encoded.new_zeros(len(programs), _WIDTH).index_add(0, owners, encoded)
        for layer in self.residuals:
            hidden = hidden + relu(layer(hidden))
        return TrunkOutput.pooled(hidden)


def tenset_mlp(
    seed: int,
    lowering: Lowering,
    recipe: Recipe = _RECIPE,
    *,
    use_estimate: bool = False,
) -> NeuralCostModel:
    def network(generator: torch.Generator) -> ScoreNet:
        trunk = TensetTrunk(generator, lowering)
        return ScoreNet(trunk, Head(generator, (_WIDTH,), relu, TORCH_GAIN))

    return NeuralCostModel("tenset-mlp", network, recipe, seed, use_estimate=use_estimate)
