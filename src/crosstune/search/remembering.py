"""Keeps the choices that a cost model makes in the build cache, so each is worked out once."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar, cast

from crosstune.records import cache, plain_data
from crosstune.records.types import Candidate, Features
from crosstune.space.dispatch import Dispatch, Option

Scorer = Callable[[Sequence[Features]], Iterable[float]]  # Higher is faster.

_CLASSES = Candidate, Dispatch, Option
_Answer = TypeVar("_Answer")


@dataclass(frozen=True)
class FixedScorer:
    """A scorer that learns nothing. Two with the same `fingerprint` give the same scores."""

    score: Scorer
    fingerprint: str

    def __call__(self, candidates: Sequence[Features]) -> Iterable[float]:
        return self.score(candidates)


def remembered(question: Sequence[object], choose: Callable[[], _Answer]) -> _Answer:
    """Returns what `choose` does, which may depend only on the `question`."""
    text = cache.read_or_make(
        cache.key_for(*question), lambda: json.dumps(plain_data.encode(choose(), _CLASSES)).encode()
    )
    return cast(_Answer, plain_data.decode(json.loads(text), _CLASSES))


def chosen_by(score: Scorer, question: Sequence[object], choose: Callable[[], _Answer]) -> _Answer:
    """Returns what `choose` does, which may depend only on `score` and on the `question`.

    Only a `FixedScorer`'s answers are remembered, since any other may still be learning.
    """
    if isinstance(score, FixedScorer):
        return remembered((*question, score.fingerprint), choose)
    return choose()
