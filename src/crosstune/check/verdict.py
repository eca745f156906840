"""Whether outputs are right. A difference from the reference is only the start of that question."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from crosstune.arrays import Array
from crosstune.check import accuracy, comparison, ties
from crosstune.check.cases import GIVEN, Case, Cases, within_domain
from crosstune.check.reference import RUNTIME, open_part, part_of
from crosstune.errors import MismatchError
from crosstune.frontend.source import Source

FLOAT64 = "a float64 evaluation"

_MOST_EXCUSED = 0.05  # Of an output's scale, however far from the truth the reference is.
_FRUITLESS_ROUNDS = 4


class Mismatch(MismatchError):
    """Its text is a clause on how the outputs differ."""

    def __init__(self, reason: str, source: Source, case: Case) -> None:
        super().__init__(reason)
        self.source, self.case = source, case


def judge_all(source: Source, cases: Cases, runs: Iterable[Sequence[Array] | str]) -> str:
    """Whose outputs the runs match, one for each case. A text says why a run failed."""
    matched, valid = cases.by, functools.cache(lambda: within_domain(source, cases))
    for case, run in zip(cases.cases, runs, strict=True):
        try:
            if isinstance(run, str):
                raise Mismatch(f"it fails on inputs that {cases.by} accepts ({run})", source, case)
            matched = FLOAT64 if judge(source, case, run) == FLOAT64 else matched
        except Mismatch:
            if not (kept := len(cases.cases) > 1 and valid()) or any(case is x for x in kept):
                raise
    return matched


def judge(source: Source, case: Case, actual: Sequence[Array]) -> str:
    """Whose outputs these match. Raises Mismatch."""
    appeal = _Appeal(source, case, actual)
    if not appeal.settled():
        # Discrete outputs mostly differ at ties, and floats where the reference has lost digits.
        discrete = any(actual[n].dtype.kind != "f" for n in appeal.doubted)
        later = (appeal.allow_ties, appeal.ask_float64)[:: 1 if discrete else -1]
        for step in (appeal.ask_unoptimised, *later):
            with contextlib.suppress(Exception):  # An opinion that cannot be had changes nothing.
                step()
            if appeal.settled():
                break
    if not appeal.doubted:
        return appeal.matched
    first, (expected, by) = appeal.doubted[0], case.expected
    wrong = comparison.difference(source.output_names[first], actual[first], expected[first], by)
    raise Mismatch(f"{wrong}" if case.kind == GIVEN else f"on {case.kind}, {wrong}", source, case)


def require_faithful(source: Source, case: Case, outputs: Sequence[Array], whose: str) -> None:
    """For a model that was translated into `source`, and itself gives these outputs."""
    try:
        if source.precision == "float32":
            judge(source, case, outputs)
        else:
            cases = Cases([case], None, 0)
            accuracy.require_within(
                source, cases, [outputs], accuracy.usual_max_error(source.precision)
            )
    except MismatchError as error:
        raise MismatchError(
            f"{source.name}: {whose} {error}. Its translation is not faithful."
        ) from None


class _Opinion(NamedTuple):
    by: str
    outputs: Sequence[Array]
    excused: Sequence[float]  # An error that each output may have beyond the tolerance.


class _Appeal:
    """An output is right once it agrees with any one opinion."""

    def __init__(self, source: Source, case: Case, actual: Sequence[Array]) -> None:
        self._source, self._case, self._actual = source, case, actual
        self.doubted, self.matched = list(range(len(actual))), case.expected.by
        self._opinions = [_Opinion(self.matched, case.expected.outputs, [0] * len(actual))]
        self._margins = [np.zeros(())] * len(actual)

    def settled(self) -> bool:
        for by, outputs, excused in self._opinions:
            for n in list(self.doubted):
                margin = self._margins[n] + excused[n]
                if not comparison.difference("", self._actual[n], outputs[n], by, margin):
                    self.doubted.remove(n)
                    self.matched = by if by == FLOAT64 else self.matched
        return not self.doubted

    def ask_unoptimised(self) -> None:
        if self._case.expected.by == RUNTIME:
            outputs = open_part(self._source, part_of(self._source), RUNTIME)(self._case.inputs)
            self._opinions.append(self._opinions[0]._replace(outputs=outputs))

    def ask_float64(self) -> None:
        """A result that is nearer the truth than the reference's passes."""
        from crosstune.check import float64  # ONNX's evaluator is slow to load.

        truth = float64.evaluate(self._source, self._case.inputs)
        errors = [
            min(_error(x.outputs[n], exact) for x in self._opinions)
            for n, exact in enumerate(truth)
        ]
        self._opinions.append(_Opinion(FLOAT64, truth, errors))

    def allow_ties(self) -> None:
        (expected, by), left = self._case.expected, []
        for margins in ties.margins(self._source, self._case.inputs, by):
            self._margins = margins
            if self.settled():
                return
            outside = (
                comparison.outside(self._actual[n], expected[n], self._margins[n])
                for n in self.doubted
            )
            left.append(sum(int(wrong.sum()) for wrong in outside))
            if left[-_FRUITLESS_ROUNDS - 1 :] == [left[-1]] * (_FRUITLESS_ROUNDS + 1):
                return


def _error(theirs: Array, truth: Array) -> float:
    if truth.dtype.kind != "f" or theirs.shape != truth.shape:
        return 0.0
    gap = comparison.distance(theirs, truth)
    return min(
        float(gap.max(initial=0, where=np.isfinite(gap))),
        _MOST_EXCUSED * comparison.scale_of(truth),
    )
