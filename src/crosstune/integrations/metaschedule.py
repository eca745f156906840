"""The Mamba cost model, for TVM's own tuner.

    from crosstune.integrations.metaschedule import MambaModel

    meta_schedule.tune_tir(module, target, work_dir, 1000, cost_model=MambaModel())

It reads a candidate's trace as `crosstune data import` reads a database's, and lowers nothing.
"""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tvm.ir.utils import derived_object
from tvm.s_tir.meta_schedule.cost_model import PyCostModel

from crosstune.destination import Destination
from crosstune.errors import UsageError
from crosstune.learn import weights
from crosstune.learn.models.mamba import mamba
from crosstune.records.devices import named_device
from crosstune.records.logs import metaschedule
from crosstune.records.types import Device, Record

__all__ = ["MambaModel"]

_STEPS_PER_RECORD, _FEWEST_STEPS = 1.5, 14
_GPU_TARGETS = ("cuda", "rocm", "opencl", "vulkan", "metal", "webgpu")


@derived_object
class MambaModel(PyCostModel):  # type: ignore[misc]
    """A MetaSchedule `CostModel`.

    `path` is a file from `crosstune train` or from `save`, to go on from. `device` names the
    hardware as `crosstune data import --device` does; by default the target stands for it.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        device: str | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self._device_name, self._seed = device, seed
        self._trained = weights.TrainedModel(mamba(seed), (), frozenset())
        self._records: list[Record] = []
        self._rng = np.random.default_rng(seed)
        if path is not None:
            self.load(path)

    def load(self, path: str | os.PathLike[str]) -> None:
        self._trained = weights.load(Path(path), self._seed)

    def save(self, path: str | os.PathLike[str]) -> None:
        trained = self._trained.updated(self._trained.model, self._records)
        Destination(path).write(weights.to_bytes(trained))

    def update(self, context: Any, candidates: Sequence[Any], results: Sequence[Any]) -> None:
        device = self._device(context)
        for candidate, result in zip(candidates, results, strict=True):
            costs = [float(seconds) for seconds in result.run_secs or ()]
            self._records.append(_record(candidate, device, costs))
        steps = max(_FEWEST_STEPS, int(_STEPS_PER_RECORD * len(candidates)))
        self._trained.model.fit(self._records, steps)

    def predict(self, context: Any, candidates: Sequence[Any]) -> NDArray[np.float64]:
        """Speeds above 0, since the evolutionary search draws parents in proportion to them."""
        device = self._device(context)
        features = [_record(candidate, device, []).features for candidate in candidates]
        scores = self._trained.model.score(features).astype(np.float64)
        scores += self._rng.normal(0, 1e-6, len(scores))  # An untrained model scores all alike.
        return np.asarray(np.exp(scores.clip(-50, 50)))

    def _device(self, context: Any) -> Device:
        if context.target is None:
            raise UsageError("The tuning context has no target. Give it one.")
        if self._device_name is not None:
            known = getattr(self._trained.model, "devices", {})
            return named_device(self._device_name, list(known.values()))
        kind, attributes = context.target.kind.name, context.target.attrs
        return Device(
            f"{kind} {attributes.get('mcpu') or attributes.get('arch') or ''}".strip(),
            "gpu" if kind in _GPU_TARGETS else "cpu",
            cores=int(attributes.get("num-cores", 0)),
            threads=int(attributes.get("max_threads_per_block", 0)),
            warp_size=int(attributes.get("thread_warp_size", 0)),
            shared_bytes=int(attributes.get("max_shared_memory_per_block", 0)),
        )


def _plain(value: Any) -> Any:
    """A trace's numbers are TVM's own objects."""
    return getattr(value, "value", str(value))


def _record(candidate: Any, device: Device, costs: list[float]) -> Record:
    trace = candidate.sch.trace.as_json(remove_postproc=False)
    tensors = [info.as_json() for info in candidate.args_info]
    row = json.loads(json.dumps([0, [trace, costs, None, tensors]], default=_plain))
    return metaschedule.parse(row, device)
