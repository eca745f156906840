"""A trained cost model as a safetensors file, which says what it has seen."""

from __future__ import annotations

import contextlib
import hashlib
import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from crosstune.errors import CrosstuneError, UsageError
from crosstune.learn.features import FEATURE_VERSION, OLDEST_FEATURE_VERSION
from crosstune.learn.model import Learner, Lowering
from crosstune.learn.models.frozen import FrozenMamba
from crosstune.records import codec
from crosstune.records.types import Exemplar, Record

VERSION = 1

_KEY = "crosstune.weights"
_EXEMPLARS = "exemplars"
# Weights of feature version 2 have this layer, which no model reads any more.
_LOOP_LAYER = ".trunk.embed_loop."
_MISFITS = (
    *(AttributeError, LookupError, OSError, RuntimeError, TypeError, ValueError),
    *(safetensors.SafetensorError, zlib.error),
)


class NewerWeights(UsageError):
    pass


class OutdatedWeights(UsageError):
    exemplars: tuple[Exemplar, ...] = ()  # These do not depend on the features.


@dataclass(frozen=True)
class TrainedModel:
    model: Learner
    devices: tuple[str, ...]  # By name.
    kernels: frozenset[str]  # The keys of those that it was trained on.
    exemplars: tuple[Exemplar, ...] = ()  # Oldest first.
    origin: str = ""  # Names the shipped knowledge base that it grew from, if any.

    def updated(self, model: Learner, sample: Sequence[Record]) -> TrainedModel:
        """Returns a copy with `model`, which has also learnt the sample's devices and kernels."""
        devices = tuple(dict.fromkeys([*self.devices, *(r.device.name for r in sample)]))
        kernels = self.kernels | {record.kernel.key for record in sample}
        return replace(self, model=model, devices=devices, kernels=kernels)


class FrozenModel(NamedTuple):
    model: FrozenMamba
    exemplars: tuple[Exemplar, ...]


def checksum(arrays: Mapping[str, NDArray[Any]]) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for name in sorted(arrays):
        digest.update(name.encode() + arrays[name].tobytes())
    return digest.hexdigest()


def to_bytes(trained: TrainedModel) -> bytes:
    layout, arrays = trained.model.state()
    if trained.exemplars:
        text = json.dumps(codec.encode_exemplars(trained.exemplars), separators=(",", ":"))
        arrays[_EXEMPLARS] = np.frombuffer(zlib.compress(text.encode()), np.uint8)
    description = {
        "version": VERSION,
        "feature_version": FEATURE_VERSION,
        "cost_model": trained.model.name,
        "layout": layout,
        "devices": trained.devices,
        "kernels": sorted(trained.kernels),
        "origin": trained.origin,
        "checksum": checksum(arrays),
    }
    return safetensors.numpy.save(arrays, {_KEY: json.dumps(description)})


@contextlib.contextmanager
def _refusing(path: Path) -> Iterator[None]:
    try:
        yield
    except CrosstuneError:
        raise
    except _MISFITS as error:
        reason = (
            "it is damaged, or is not a cost model" if path.is_file() else "there is no such file"
        )
        raise UsageError(f"{path}: {reason}. Name a file that `crosstune train` wrote.") from error


def _read(path: Path) -> tuple[dict[str, Any], dict[str, NDArray[Any]], tuple[Exemplar, ...]]:
    """Returns the description, the model's arrays and the exemplars."""
    with safetensors.safe_open(path, "np") as file:
        about = json.loads(file.metadata()[_KEY])
        if about["version"] > VERSION or about["feature_version"] > FEATURE_VERSION:
            raise NewerWeights(f"{path}: it was written by a newer release. Upgrade crosstune.")
        names = file.keys()
        arrays = {name: file.get_tensor(name) for name in names}
    finite = all(np.isfinite(array).all() for array in arrays.values())
    if not finite or checksum(arrays) != about["checksum"]:
        raise ValueError("the weights are not as they were written")
    exemplars = _unpacked(arrays.pop(_EXEMPLARS)) if _EXEMPLARS in arrays else ()
    if (version := about["feature_version"]) < OLDEST_FEATURE_VERSION:
        old = OutdatedWeights(f"{path}: it reads features of version {version}. Train it again.")
        old.exemplars = exemplars
        raise old
    return about, {name: x for name, x in arrays.items() if _LOOP_LAYER not in name}, exemplars


def load(path: Path, seed: int = 0, lowering: Lowering | None = None) -> TrainedModel:
    """Reads a model. `seed` is for further training, and `lowering` for models that need one."""
    from crosstune.learn.models import catalogue  # It loads torch.

    with _refusing(path):
        about, arrays, exemplars = _read(path)
        model = catalogue.create(about["cost_model"], seed, lowering)
        model.restore(about["layout"], arrays)
        devices, kernels = tuple(about["devices"]), frozenset(about["kernels"])
        return TrainedModel(
            model, devices=devices, kernels=kernels, exemplars=exemplars, origin=about["origin"]
        )


def load_frozen(path: Path) -> FrozenModel | None:
    """Reads a model for scoring in NumPy. Returns None if this kind of model needs torch."""
    with _refusing(path):
        about, arrays, exemplars = _read(path)
        if not FrozenMamba.reads(about["cost_model"], about["layout"]):
            return None
        return FrozenModel(FrozenMamba(about["layout"], arrays), exemplars)


def origin_of(path: Path) -> str:
    with _refusing(path):
        return str(_description(path)["origin"])


def device_keys_of(path: Path) -> set[str]:
    """Returns the keys of the devices that a network was trained on, without loading torch."""
    with _refusing(path):
        return {codec.decode_device(x).key for x in _description(path)["layout"]["devices"]}


def _description(path: Path) -> Any:
    with safetensors.safe_open(path, "np") as file:
        return json.loads(file.metadata()[_KEY])


def _unpacked(packed: NDArray[np.uint8]) -> tuple[Exemplar, ...]:
    return codec.decode_exemplars(json.loads(zlib.decompress(packed.tobytes())))
