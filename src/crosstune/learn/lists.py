"""Labels, and the lists of one kernel's records that a training step ranks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from crosstune.records.types import Features, Record


def labels(records: Sequence[Record]) -> NDArray[np.float64]:
    """`best cost / cost` for records of one kernel and device, and 0 for a failed trial."""
    costs = np.array([record.cost for record in records])
    costs[~(costs > 0)] = np.inf  # A cost of 0 means that nothing was measured.
    best = costs.min(initial=np.inf)
    return best / costs if np.isfinite(best) else np.zeros(len(records))


@dataclass(frozen=True)
class Lists:
    """One step's examples. `candidates` fills the true places of `mask`, row by row."""

    candidates: list[Features]
    labels: NDArray[np.float32]  # [list, item]
    mask: NDArray[np.bool_]  # [list, item]


@dataclass(frozen=True)
class _Group:
    records: list[Record]
    labels: NDArray[np.float64]
    chances: NDArray[np.float64]
    weight: float


class ListSampler:
    """Draws lists from a growing set of records.

    A kernel's draws are shared equally among all its records, its fast ones, and those added
    since the last call. The search needs the order of the fast ones most, and new ones hold the
    model's latest mistakes.
    """

    def __init__(self, rng: np.random.Generator, lists: int, items: int) -> None:
        self._rng = rng
        self._lists = lists
        self._items = items
        self._known: dict[tuple[str, str], int] = {}

    def draw(self, records: Sequence[Record], steps: int) -> Iterator[Lists]:
        """Yield `steps` batches, or none if no kernel has two records that differ.

        Each kernel's records are expected oldest first.
        """
        groups = self._group(records)
        if not groups:
            return
        weights = np.array([group.weight for group in groups])
        for _ in range(steps):
            chosen = self._rng.choice(len(groups), self._lists, p=weights / weights.sum())
            yield self._sample([groups[index] for index in chosen])

    def _group(self, records: Sequence[Record]) -> list[_Group]:
        by_key: dict[tuple[str, str], list[Record]] = defaultdict(list)
        for record in records:
            by_key[record.kernel.key, record.device.key].append(record)
        groups = []
        for key, members in by_key.items():
            speeds = labels(members)
            if speeds.min() == speeds.max():
                continue
            count = len(members)
            new = np.arange(count) >= self._known.get(key, 0)
            self._known[key] = count
            fast = 1 / (4 + np.argsort(np.argsort(-speeds, kind="stable")))
            chances = 1 / count + fast / fast.sum() + new / max(new.sum(), self._items / 2)
            # Roots keep a much-tuned kernel from crowding out the others.
            weight = np.sqrt(count) + 2 * np.sqrt(new.sum())
            groups.append(_Group(members, speeds, chances / chances.sum(), weight))
        return groups

    def _sample(self, groups: list[_Group]) -> Lists:
        candidates: list[Features] = []
        speeds = np.zeros((len(groups), self._items), np.float32)
        mask = np.zeros(speeds.shape, np.bool_)
        for row, group in enumerate(groups):
            count = min(self._items, len(group.records))
            chosen = self._rng.choice(len(group.records), count, replace=False, p=group.chances)
            candidates += [group.records[index].features for index in chosen]
            speeds[row, :count] = group.labels[chosen]
            mask[row, :count] = True
        return Lists(candidates, speeds, mask)
