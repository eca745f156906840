"""Continual knowledge distillation, built from the published description of TCL (arXiv 2604.12891)
and after Progress & Compress (arXiv 1805.06370).

The model is the knowledge base (KB). It learns devices in turn, does not grow, and needs no
earlier device's records.

1. Progress. The KB is frozen. An active column learns the new sample, with gated lateral links:

       h_i = act(W_i h_(i-1) + alpha_i * U_i ReLU(V_i h_kb_(i-1)))

2. Compress. The column's scores are the teacher, and the KB is trained on

       beta * L_rank + (1 - beta) * L_distil + mu * L_recall
       + lambda/2 * sum F * (theta - theta_old)^2

   `L_recall` is ours. It presents the same programs as an earlier device's, and is the distance
   from the old KB's scores for them. The last term alone either forgets or cannot learn. Given
   other kernels to rehearse, every second step presents those instead.

3. `consolidate` sets `F = gamma * F + this device's mean squared gradient`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import relu

from crosstune.learn.layers import Dense
from crosstune.learn.lists import Lists
from crosstune.learn.model import OnProgress, subrange
from crosstune.learn.models.neural import NeuralCostModel, in_batches
from crosstune.learn.optimiser import Adam, ByName, compute_gradients, one_thread, zero_padded
from crosstune.records.types import Device, Features, Record

_PROGRESS_SHARE = 0.4
_BETA = 0.5
_LAMBDA = 10.0
_GAMMA = 1.0
_LINK_WIDTH = 32
_IMPORTANCE_SHARE = 1 / 40  # Of the steps of training, for estimating F.


@dataclasses.dataclass(frozen=True)
class Retention:
    """How the KB holds to its old scores. The defaults suit a few devices that differ widely."""

    mu: float = 1.0
    nearest: int = 0  # So many devices, the closest to the new one, get every second turn.
    device_lr_scale: float = 1.0  # Multiplies the steps of the weights that tell devices apart.
    rehearsal: Sequence[Sequence[Features]] = ()  # Unmeasured candidates, by kernel.
    # An ancestor of the KB. The devices that it knows are held to its scores, and not to the KB's,
    # so that what each of many transfers loses does not add up.
    ancestor: NeuralCostModel | None = None


class _Link(nn.Module):
    def __init__(self, generator: torch.Generator, inputs: int, outputs: int) -> None:
        super().__init__()
        self.v, self.u = (
            Dense(generator, inputs, _LINK_WIDTH),
            Dense(generator, _LINK_WIDTH, outputs),
        )
        self.alpha = nn.Parameter(torch.zeros(outputs))

    def forward(self, hidden: Tensor) -> Tensor:
        lateral: Tensor = self.u(relu(self.v(hidden)))
        return self.alpha * lateral


class ActiveColumn:
    """It starts as a copy of the KB with its gates shut, since a small sample cannot teach more."""

    def __init__(self, base: NeuralCostModel) -> None:
        self._base, self.model = base, base.copy(int(base.rng.integers(2**63)))
        self.links = nn.ModuleList()
        self._hidden: dict[str, Tensor] = {}
        self._names = base.network.trunk.linked
        for name in self._names:
            outputs, inputs = base.network.trunk.get_parameter(f"{name}.weight").shape
            self.links.append(_Link(base.generator(), inputs, outputs))

    @contextlib.contextmanager
    def linked(self) -> Iterator[None]:
        def note(name: str, _: nn.Module, inputs: tuple[Tensor]) -> None:
            self._hidden[name] = inputs[0]

        def add(name: str, link: nn.Module, *call: Tensor) -> Tensor:
            lateral: Tensor = link(self._hidden[name])
            return call[-1] + lateral

        with contextlib.ExitStack() as hooks:
            for name, link in zip(self._names, self.links, strict=True):
                theirs, ours = (
                    m.network.trunk.get_submodule(name) for m in (self._base, self.model)
                )
                hooks.enter_context(theirs.register_forward_pre_hook(functools.partial(note, name)))
                hooks.enter_context(ours.register_forward_hook(functools.partial(add, name, link)))
            yield

    def outputs(self, candidates: Sequence[Features]) -> Tensor:
        with torch.no_grad():
            self._base.network.trunk(candidates)
        return self.model.outputs(candidates)


def learn(
    base: NeuralCostModel,
    sample: Sequence[Record],
    steps: int,
    on_progress: OnProgress,
    retention: Retention,
) -> None:
    """Steps 1 and 2, which share the `steps`."""
    candidates = [record.features for record in sample]
    earlier = recall_order(base, {c.device for c in candidates}, retention.nearest)
    first = int(_PROGRESS_SHARE * steps)
    with one_thread(), torch.enable_grad():
        base.register_features(candidates)
        teacher = _progress(base, sample, first, subrange(on_progress, 0, 0.25))
        batches = base.batches(sample, steps - first, subrange(on_progress, 0.25, 1))
        _compress(base, batches, teacher, earlier, retention)


def recall_order(base: NeuralCostModel, new: Collection[Device], nearest: int) -> list[Device]:
    """The order in which earlier devices are recalled.

    One that the model cannot tell from a new device has no turn: it would undo the transfer.
    """
    token, known = (
        base.network.trunk.device_token,
        (d for d in base.devices.values() if d not in new),
    )
    tokens = [token(device) for device in new]
    gaps = {d: min((np.abs(token(d) - x).sum() for x in tokens), default=0) for d in known}
    earlier = [device for device, gap in gaps.items() if gap]
    closest = sorted(earlier, key=gaps.__getitem__)[:nearest]
    return [d for pair in zip(itertools.cycle(closest), earlier) for d in pair] or earlier


def _progress(
    base: NeuralCostModel, sample: Sequence[Record], steps: int, on_progress: OnProgress
) -> dict[int, float]:
    """The active column's score for each of the sample's features, by its `id`."""
    column, candidates = ActiveColumn(base), [record.features for record in sample]
    optimiser = base.optimiser(nn.ModuleList([column.model.network, column.links]))
    with column.linked():
        for lists, factor in column.model.batches(sample, steps, on_progress):
            optimiser.step(base.loss(lists, column.outputs(lists.candidates)), factor)
        scores = in_batches(column.outputs, candidates).tolist()
    return dict(zip(map(id, candidates), scores, strict=True))


def _compress(
    base: NeuralCostModel,
    batches: Iterator[tuple[Lists, float]],
    teacher: dict[int, float],
    earlier: Sequence[Device],
    retention: Retention,
) -> None:
    old, rehearsal = base.copy(0), retention.rehearsal
    scales = {
        f"trunk.{name}": retention.device_lr_scale for name in base.network.trunk.device_weights
    }
    anchors = {name: weight.detach() for name, weight in old.network.named_parameters()}
    importance = {name: zero_padded(base.importance.get(name), x) for name, x in anchors.items()}
    # Weight decay would pull the weights off their anchors, whatever their importance.
    optimiser = Adam(base.network, base.recipe.scaled_learning_rate, weight_decay=0)
    for step, (lists, factor) in enumerate(batches):
        outputs = base.outputs(lists.candidates)
        targets = torch.tensor([teacher[id(candidate)] for candidate in lists.candidates])
        sizes = lists.mask.sum(1).tolist()
        loss = _BETA * base.loss(lists, outputs) + (1 - _BETA) * _distance(outputs - targets, sizes)
        recalled = []
        if rehearsal and (step % 2 or not earlier):
            pools = [rehearsal[at] for at in base.rng.integers(len(rehearsal), size=len(sizes))]
            recalled, sizes = [c for pool in pools for c in pool], list(map(len, pools))
        elif earlier:
            device = earlier[(step // 2 if rehearsal else step) % len(earlier)]
            recalled = [dataclasses.replace(c, device=device) for c in lists.candidates]
        if recalled:
            remembered = _remembered(recalled, old, retention.ancestor or old)
            loss = loss + retention.mu * _distance(base.outputs(recalled) - remembered, sizes)
        gradients = compute_gradients(base.network, loss)
        for name, weight in base.network.named_parameters():
            if name in gradients:
                drift = weight.detach() - anchors[name]
                gradients[name] = gradients[name].addcmul(importance[name], drift, value=_LAMBDA)
        optimiser.apply(gradients, factor, scales)


def _remembered(
    candidates: Sequence[Features], old: NeuralCostModel, ancestor: NeuralCostModel
) -> Tensor:
    sources = [ancestor if c.device.key in ancestor.devices else old for c in candidates]
    scores = torch.empty(len(candidates))
    with torch.no_grad():
        for model in dict.fromkeys(sources):
            mask = [source is model for source in sources]
            scores[torch.tensor(mask)] = model.outputs(list(itertools.compress(candidates, mask)))
    return scores


def _distance(errors: Tensor, sizes: list[int]) -> Tensor:
    """The variance of the errors within each list: an offset changes no order."""
    return torch.stack([part.var(correction=0) for part in errors.split(sizes)]).mean()


def consolidate(model: NeuralCostModel, records: Sequence[Record], trained_steps: int) -> None:
    """Notes how much each weight matters to these records, which the model has just learnt."""
    totals: ByName = {name: _GAMMA * values for name, values in model.importance.items()}
    steps = 1 + int(_IMPORTANCE_SHARE * trained_steps)
    with one_thread(), torch.enable_grad():
        for lists, _ in model.batches(records, steps):
            for name, gradient in compute_gradients(model.network, model.loss(lists)).items():
                totals[name] = zero_padded(totals.get(name), gradient) + gradient**2 / steps
    model.importance = totals
