"""A trained cost model as a safetensors file, which says what it has seen."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from crosstune.errors import CrosstuneError, UsageError
from crosstune.learn.features import FEATURE_VERSION
from crosstune.learn.model import Learner, Lowering
from crosstune.learn.models import catalogue

VERSION = 1

_KEY = "crosstune.weights"
_MISFITS = (LookupError, OSError, RuntimeError, TypeError, ValueError, safetensors.SafetensorError)


@dataclass(frozen=True)
class TrainedModel:
    model: Learner
    devices: tuple[str, ...]  # By name.
    kernels: frozenset[str]  # The keys of those that it was trained on.


def to_bytes(trained: TrainedModel) -> bytes:
    layout, arrays = trained.model.state()
    description = {
        "version": VERSION,
        "feature_version": FEATURE_VERSION,
        "cost_model": trained.model.name,
        "layout": layout,
        "devices": trained.devices,
        "kernels": sorted(trained.kernels),
    }
    return safetensors.numpy.save(arrays, {_KEY: json.dumps(description)})


def load(path: Path, seed: int = 0, lowering: Lowering | None = None) -> TrainedModel:
    """`seed` is for any further training, and `lowering` for the models that need one."""
    try:
        with safetensors.safe_open(path, "np") as file:
            description = json.loads(file.metadata()[_KEY])
            _check_versions(path, description["version"], description["feature_version"])
            names = file.keys()
            arrays = {name: file.get_tensor(name) for name in names}
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise ValueError("a weight is not finite")
        model = catalogue.create(description["cost_model"], seed, lowering)
        model.restore(description["layout"], arrays)
        return TrainedModel(model, tuple(description["devices"]), frozenset(description["kernels"]))
    except CrosstuneError:
        raise
    except _MISFITS as error:
        reason = (
            "it is damaged, or is not a cost model" if path.is_file() else "there is no such file"
        )
        raise UsageError(f"{path}: {reason}. Name a file that `crosstune train` wrote.") from error


def _check_versions(path: Path, version: int, feature_version: int) -> None:
    if version > VERSION or feature_version > FEATURE_VERSION:
        raise UsageError(f"{path}: it was written by a newer release. Upgrade crosstune.")
    if feature_version != FEATURE_VERSION:
        raise UsageError(f"{path}: it reads features of version {feature_version}. Train it again.")
