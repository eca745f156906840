"""A control: TLP's network on the Mamba model's inputs."""

from collections.abc import Sequence

import torch
from torch.nn.functional import relu

from crosstune.learn.layers import Dense
from crosstune.learn.models.context import SUMMARY_WIDTH, ContextTrunk
from crosstune.learn.models.neural import (
    PUBLISHED,
    Head,
    NeuralCostModel,
    Recipe,
    ScoreNet,
    TrunkOutput,
)
from crosstune.learn.models.tlp import ENCODER_WIDTHS, HEAD_WIDTHS, WIDTH, TlpLayers
from crosstune.records.types import Features


class EnrichedTrunk(ContextTrunk):
    """TLP's layers on all that the Mamba model reads, to tell the network from its inputs."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__(generator, ENCODER_WIDTHS[0])
        self.layers = TlpLayers(generator)
        self.bypass = Dense(generator, SUMMARY_WIDTH, WIDTH)

    def forward(self, candidates: Sequence[Features]) -> TrunkOutput:
        rows, present, summary = self.sequences(candidates)
        counts = present.float()
        rows = self.layers(rows.flatten(0, 1), torch.arange(counts.numel()).view_as(counts), counts)
        return TrunkOutput(
            rows + self.bypass(summary)[:, None], counts / counts.sum(1, keepdim=True)
        )


def enriched_tlp(seed: int = 0) -> NeuralCostModel:
    """With the Mamba model's features, loss and lists, at TLP's learning rate."""

    def network(generator: torch.Generator) -> ScoreNet:
        return ScoreNet(EnrichedTrunk(generator), Head(generator, HEAD_WIDTHS, relu, gain=0.0))

    recipe = Recipe(learning_rate=PUBLISHED.learning_rate)
    return NeuralCostModel("tlp-enriched", network, recipe, seed, use_estimate=True)
