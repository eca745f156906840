"""The knowledge base that a run starts from: the user's own, or else the one that ships.

A run never fails for it. What goes wrong is a warning, and the shipped one stands in.
"""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from crosstune.errors import UsageError
from crosstune.files import replacing
from crosstune.learn import weights
from crosstune.learn.lists import grouped
from crosstune.learn.weights import TrainedModel
from crosstune.records.home import home
from crosstune.records.store import Store
from crosstune.records.types import Device, Exemplar, Record
from crosstune.sites.kept_speeds import with_speeds
from crosstune.space.candidates import with_todays_features

# By `Device.kind`. CPUs and GPUs have no sketch in common, and so nothing to teach each other.
_NAMES = {"cpu": "knowledge.safetensors", "gpu": "knowledge-gpu.safetensors"}
SHIPPED = {kind: Path(__file__).with_name(f"{kind}.safetensors") for kind in _NAMES}

_LEARNING_SHARE, _LONGEST_LEARNING_S = 0.06, 30.0
_RETRAINING_SHARE, _LONGEST_RETRAINING_S = 0.25, 30.0
_MOST_RETRAINED = 10_000  # Records, the latest.


def own_path(kind: str = "cpu") -> Path:
    return home() / _NAMES[kind]


def current_path() -> Path:
    return own_path() if own_path().exists() else SHIPPED["cpu"]


def shipped(kind: str = "cpu") -> TrainedModel:
    return weights.load(SHIPPED[kind])


def learning_seconds(budget_s: float) -> float:
    return min(_LEARNING_SHARE * budget_s, _LONGEST_LEARNING_S)


class KnowledgeBase:
    """The user's knowledge base for one kind of device. Without `learns`, its file is left alone.

    A tuning run names the device that it `tunes_for`. If that is a CPU on which the shipped model
    was trained, one run's records would not improve the model, and so `self.learns` is false. A
    file that is damaged, or is from an earlier release, is still mended.
    """

    def __init__(
        self,
        store: Store,
        seed: int,
        learns: bool,
        stop: Callable[[], bool],
        kind: str = "cpu",
        tunes_for: Device | None = None,
    ) -> None:
        self._store = store
        self._seed = seed
        self._stop = stop
        self._may_write = learns
        self.kind = kind
        self.path = own_path(kind)
        # Whether the run ends by learning, and so has to leave time for that.
        self.learns = learns and not (tunes_for and _is_shipped_cpu(tunes_for))

    def open(self, budget_s: float) -> TrainedModel:
        base, path = shipped(self.kind), self.path
        if not path.exists():
            return base
        try:
            users = weights.load(path)
        except weights.NewerWeights:
            self._leave_file_alone()
            _warn(f"{path} is from a newer release, so this run neither uses nor changes it.")
            return base
        except weights.OutdatedWeights as error:
            return self._migrated(base, error.exemplars, budget_s)
        except UsageError:
            users = None
        if users is None or users.model.name != base.model.name:
            aside = self._set_aside()
            _warn(f"{path} is damaged{aside}. Starting from the shipped knowledge base.")
            return base
        if users.origin and users.origin != base.origin:
            return self._migrated(base, users.exemplars, budget_s)
        return users

    def frozen(self) -> weights.FrozenModel | None:
        """Opens it for scoring in NumPy. Returns None if `open` would mend anything, or warn."""
        if not self.path.exists():
            return weights.load_frozen(SHIPPED[self.kind])
        with contextlib.suppress(UsageError):
            if weights.origin_of(self.path) in ("", weights.origin_of(SHIPPED[self.kind])):
                return weights.load_frozen(self.path)
        return None

    def learn(
        self,
        earlier: Sequence[Record],
        fresh: Sequence[Record],
        winners: Iterable[Exemplar],
        seconds: float,
    ) -> bool:
        """Learns a run's records and stores its winners. Returns whether the weights changed."""
        if not self.learns or not fresh:
            return False
        from crosstune.knowledge import adaptation  # It loads torch.

        known = self.open(0)  # Anew, since another run may have changed it.
        better = adaptation.adapt_if_better(
            known,
            shipped(self.kind),
            earlier=earlier,
            fresh=fresh,
            seconds=seconds,
            seed=self._seed,
            stop=self._stop,
        )
        return self.save(adaptation.with_winners(better or known, winners)) and better is not None

    def save(self, known: TrainedModel) -> bool:
        if not self._may_write:
            return False
        try:
            with replacing(self.path) as file:
                file.write(weights.to_bytes(known))
        except OSError as error:
            _warn(f"{self.path} cannot be written ({error.strerror}). The records are stored.")
            return False
        return True

    def _leave_file_alone(self) -> None:
        self.learns = self._may_write = False

    def _migrated(
        self, base: TrainedModel, exemplars: Sequence[Exemplar], budget_s: float
    ) -> TrainedModel:
        """Retrains a file that grew from an earlier release's model, and keeps its winners."""
        from crosstune.knowledge import adaptation

        base = adaptation.with_winners(replace(base, exemplars=tuple(exemplars)), base.exemplars)
        if not self._may_write:
            _warn(f"{self.path} is from an earlier release. A run that learns will retrain it.")
            return base
        seconds = min(_RETRAINING_SHARE * budget_s, _LONGEST_RETRAINING_S)
        if not (records := _rankable_records(self._store, self.kind)):
            retrained: TrainedModel | None = base
        else:
            retrained = adaptation.adapt_within(
                base, "ckd", records, seconds=seconds, seed=self._seed, stop=self._stop
            )
        if retrained is None:
            self._leave_file_alone()  # Or the file would be replaced, and never be retrained.
            _warn(f"{self.path} is from an earlier release. A longer run will retrain it.")
            return base
        if self.save(retrained):
            _warn(f"{self.path} was from an earlier release, and is retrained from the store.")
        return retrained

    def _set_aside(self) -> str:
        """Renames a damaged file. Returns a clause that says where it went, if it was moved."""
        if not self._may_write:
            return ""
        path = self.path
        names = (path.with_name(f"{path.name}.damaged-{n}") for n in itertools.count(1))
        try:
            return f", and is set aside as {path.rename(next(n for n in names if not n.exists()))}"
        except OSError:
            self._leave_file_alone()
            return ""


def _rankable_records(store: Store, kind: str) -> list[Record]:
    """Returns the store's latest records of crosstune's sketches, with today's features."""
    latest: deque[Record] = deque(maxlen=_MOST_RETRAINED)
    for summary in store.summaries():
        if summary.device.kind == kind:
            latest.extend(r for r in store.device_records(summary.device) if r.candidate.version)
    rankable = (group for group in grouped(latest) if len({r.cost for r in group}) > 1)
    # Those of an earlier release came without their CPU's speeds, which may be known by now.
    return [
        record
        for group in rankable
        for record in with_todays_features(group, _with_known_speeds(group[-1].device))
    ]


def _is_shipped_cpu(device: Device) -> bool:
    return device.key in weights.device_keys_of(SHIPPED["cpu"])


def _with_known_speeds(device: Device) -> Device:
    return device if device.speeds else with_speeds(device, None)


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
