"""A trained cost model as a safetensors file, which says what it has seen."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

import safetensors
import safetensors.torch

from crosstune.errors import UsageError
from crosstune.learn.features import FEATURE_VERSION, Slots
from crosstune.learn.mamba import MambaCostModel

VERSION = 1

_KEY = "crosstune.weights"


@dataclass(frozen=True)
class TrainedModel:
    model: MambaCostModel
    devices: tuple[str, ...]  # By name.
    kernels: frozenset[str]  # The keys of those that it was trained on.


def to_bytes(trained: TrainedModel) -> bytes:
    description = {
        "version": VERSION,
        "feature_version": FEATURE_VERSION,
        "cost_model": "mamba",
        "settings": trained.model.settings,
        "derived_features": trained.model.slots.names,
        "devices": trained.devices,
        "kernels": sorted(trained.kernels),
    }
    return safetensors.torch.save(
        trained.model.network.state_dict(), {_KEY: json.dumps(description)}
    )


def load(path: Path, seed: int = 0) -> TrainedModel:
    """`seed` is for any further training."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            description = json.loads(file.metadata()[_KEY])
            _check_versions(path, description["version"], description["feature_version"])
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise ValueError("a weight is not finite")
        model = MambaCostModel(seed, **description["settings"])
        model.slots = Slots(description["derived_features"])
        model.network.grow(len(model.slots))
        model.network.load_state_dict(tensors)
        return TrainedModel(model, tuple(description["devices"]), frozenset(description["kernels"]))
    except UsageError:
        raise
    except (
        safetensors.SafetensorError,
        OSError,
        KeyError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        reason = (
            "it is damaged, or is not a cost model" if path.is_file() else "there is no such file"
        )
        raise UsageError(f"{path}: {reason}. Name a file that `crosstune train` wrote.") from error


def _check_versions(path: Path, version: int, feature_version: int) -> None:
    if version > VERSION or feature_version > FEATURE_VERSION:
        raise UsageError(f"{path}: it was written by a newer release. Upgrade crosstune.")
    if feature_version != FEATURE_VERSION:
        raise UsageError(f"{path}: it reads features of version {feature_version}. Train it again.")
