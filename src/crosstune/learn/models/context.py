"""A candidate as tokens: its device, kernel and derived features, and then its primitives."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu

from crosstune.learn import features
from crosstune.learn.layers import Dense
from crosstune.learn.model import Floats
from crosstune.learn.models.neural import Trunk
from crosstune.records.types import Device, Features

TOKENS = 3
SUMMARY_WIDTH = _HIDDEN = 96


class Sequences(NamedTuple):
    rows: Tensor  # [candidate, row, width]: the three tokens, primitives, and padding.
    present: Tensor  # [candidate, row]: false on padding.
    summary: Tensor  # [candidate, SUMMARY_WIDTH]: the three tokens' sources, mixed.


class ContextTrunk(Trunk):
    """The first layers of every network that reads all of `Features`.

    A device enters as its difference from the first one that was trained on, through weights that
    start at 0. So a model of one device treats any other as that one, and what it learns there
    about a second device leaves its scores for the first as they were.
    """

    origin: Tensor
    device_weights = ("embed_device",)
    later_weights = ("origin", "embed_device")

    def __init__(self, generator: torch.Generator, width: int) -> None:
        super().__init__()
        self.slots = features.Slots()
        self._bounds: features.Bounds = []
        self.register_buffer("origin", torch.zeros(features.DEVICE_WIDTH))
        self.embed_device = nn.Parameter(torch.zeros(features.DEVICE_WIDTH, 3 * _HIDDEN + width))
        self.embed_kernel = Dense(generator, features.KERNEL_WIDTH, _HIDDEN + width, gain=0.5)
        self.embed_derived = nn.Parameter(torch.zeros(0, features.DERIVED_WIDTH, _HIDDEN))
        self.mix_first = Dense(generator, _HIDDEN, _HIDDEN)
        self.mix_second = Dense(generator, _HIDDEN, _HIDDEN)
        self.derived_token = Dense(generator, _HIDDEN, width)
        self.embed_primitive = Dense(generator, features.PATCH * features.PRIMITIVE_WIDTH, width)

    def register_features(self, candidates: Sequence[Features]) -> None:
        if not self.origin.any():
            self.origin = torch.from_numpy(features.device_token(candidates[0].device))
        self._grow(sorted({name for c in candidates for name in c.derived}))

    def _grow(self, names: Sequence[str]) -> None:
        self.slots.extend(names)
        if missing := len(self.slots) - len(self.embed_derived):
            padded = pad(self.embed_derived.detach(), (0, 0, 0, 0, 0, missing))
            self.embed_derived = nn.Parameter(padded)

    def layout(self) -> dict[str, Any]:
        return {"derived_features": self.slots.names, "device_bounds": self._bounds}

    def restore_layout(self, layout: Mapping[str, Any]) -> None:
        self._grow(layout["derived_features"])
        self._bounds = [(int(c), float(a), float(b)) for c, a, b in layout["device_bounds"]]

    def clamp_devices(self, devices: Iterable[Device]) -> None:
        """From now on, a property that varies among these devices is held within their range.

        What tells one thread from two says nothing of sixty-four. Properties that do not vary
        have no weights yet, and stay free to tell a new device apart.
        """
        tokens = np.array([features.device_token(device) for device in devices])
        ranges = enumerate(zip(tokens.min(0).tolist(), tokens.max(0).tolist(), strict=True))
        self._bounds = [(column, low, high) for column, (low, high) in ranges if low < high]

    def device_token(self, device: Device) -> Floats:
        return features.clamped(features.device_token(device), self._bounds)

    def sequences(self, candidates: Sequence[Features]) -> Sequences:
        batch = features.encode(candidates, self.slots, features.PATCH)
        differences = features.device_differences(batch.device, self.origin.numpy(), self._bounds)
        device = torch.from_numpy(differences) @ self.embed_device
        shift, first_scale, second_scale, device_token = device.tensor_split(
            [_HIDDEN, 2 * _HIDDEN, 3 * _HIDDEN], dim=1
        )
        kernel = self.embed_kernel(torch.from_numpy(batch.kernel))
        quantities = torch.from_numpy(batch.derived).flatten(1) @ self.embed_derived.flatten(0, 1)
        summary = silu(quantities + kernel[:, :_HIDDEN] + shift) * (1 + first_scale)
        summary = summary + self.mix_second(silu(self.mix_first(summary)) * (1 + second_scale))

        tokens = torch.stack([device_token, kernel[:, _HIDDEN:], self.derived_token(summary)], 1)
        primitives = silu(self.embed_primitive(torch.from_numpy(batch.primitives)))
        rows = torch.cat([tokens, primitives], 1)
        present = torch.arange(rows.shape[1]) < torch.from_numpy(batch.lengths)[:, None] + TOKENS
        return Sequences(rows, present, summary)
