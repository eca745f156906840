"""Moses, built from its published description (arXiv 2201.05752).

Only some of a model's weights carry over to another device. In each phase, every weight is scored
by `|w * dL/dw|` on the new device, and the top half is taken to be transferable. Those take the
gradient steps, and the rest only decay toward zero.
"""

import itertools
from collections.abc import Sequence

import torch

from crosstune.learn.lists import Lists
from crosstune.learn.model import OnProgress
from crosstune.learn.models.neural import NeuralCostModel
from crosstune.learn.optimiser import ByName, compute_gradients, one_thread
from crosstune.records.types import Record

_TRANSFERABLE = 0.5
_PHASE_STEPS = 100
_SCORING_STEPS = 8  # The batches at a phase's start on which the weights are scored.
_DECAY = 1e-4  # Per step, at the full learning rate.


def transferable(model: NeuralCostModel, batches: Sequence[Lists]) -> ByName:
    """A mask for each parameter.

    A weight of exactly 0 has never been trained and would score 0 for ever, so it is left free.
    """
    weights = dict(model.network.named_parameters())
    scores = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    for lists in batches:
        for name, gradient in compute_gradients(model.network, model.loss(lists)).items():
            scores[name] += (weights[name].detach() * gradient).abs()
    trained = torch.cat([scores[name][weight != 0] for name, weight in weights.items()])
    threshold = trained.kthvalue(max(1, round((1 - _TRANSFERABLE) * len(trained)))).values
    return {name: (scores[name] > threshold) | (weight == 0) for name, weight in weights.items()}


def learn(
    model: NeuralCostModel, sample: Sequence[Record], steps: int, on_progress: OnProgress
) -> None:
    optimiser, batches = model.optimiser(model.network), model.batches(sample, steps, on_progress)
    with one_thread(), torch.enable_grad():
        while phase := list(itertools.islice(batches, _PHASE_STEPS)):
            masks = transferable(model, [lists for lists, _ in phase[:_SCORING_STEPS]])
            for lists, factor in phase:
                optimiser.apply(compute_gradients(model.network, model.loss(lists)), factor, masks)
                with torch.no_grad():
                    for name, weight in model.network.named_parameters():
                        weight.mul_(1 - _DECAY * factor * ~masks[name])
