"""The check below float32, where no element is exact: each output's relative L2 error."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from crosstune.arrays import Array
from crosstune.check import comparison
from crosstune.check.cases import Case, Cases
from crosstune.check.reference import Feed
from crosstune.check.widened import as_numbers
from crosstune.errors import MismatchError
from crosstune.frontend.source import Source

Outputs = Sequence[Array]

MASK = "attention_mask"


class OverBound(MismatchError):
    """The error is above its bound, which wider layers may mend."""


def usual_max_error(precision: str) -> float:
    return 0.1 if precision == "int8" else 0.02


def relative_error(actual: Sequence[Array], expected: Sequence[Array]) -> float:
    """Of one output, over several runs. For integers, it is the share of elements that differ."""
    wrong = whole = 0.0
    for ours, theirs in zip(map(as_numbers, actual), map(as_numbers, expected), strict=True):
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return math.inf
        if theirs.dtype.kind != "f":
            wrong, whole = wrong + np.count_nonzero(ours != theirs), whole + theirs.size
            continue
        truth = theirs.astype(np.float64)
        gaps, sizes = comparison.distance(ours, truth), comparison.finite_sizes(truth)
        # A mask's -1e9 would hide any error in the rest.
        counted = (sizes <= comparison.scale_of(truth)) | (gaps > 0)
        wrong, whole = wrong + np.sum(gaps**2), whole + np.sum(sizes**2, where=counted)
    share = float(wrong / whole) if whole else math.inf if wrong else 0.0
    return math.sqrt(share) if expected[0].dtype.kind == "f" else share


def errors(runs: Iterable[Outputs], expected: Iterable[Outputs]) -> list[float]:
    """Each output's."""
    sides = zip(*runs, strict=True), zip(*expected, strict=True)
    return [relative_error(*pair) for pair in zip(*sides, strict=True)]


def without_padding(source: Source, inputs: Feed, outputs: Outputs) -> list[Array]:
    """Returns the outputs with zeros for the finite values of the tokens that are masked out."""
    mask, names = inputs.get(MASK), source.metadata.get("dimensions", {})
    if not isinstance(mask, np.ndarray) or mask.ndim != 2 or mask.all():
        return list(outputs)

    def cleared(name: str, output: Array) -> Array:
        # A matrix of the mask's shape may hold features, unless its axis has the tokens' name.
        axes = names.get(name, ())[1:], names.get(MASK, ())[1:]
        is_by_token = output.ndim > 2 or (any(axes[0]) and axes[0] == axes[1])
        if output.shape[:2] != mask.shape or not is_by_token:
            return output
        is_token = (mask != 0).reshape(*mask.shape, *[1] * (output.ndim - 2))
        return np.where(is_token | ~np.isfinite(as_numbers(output)), output, output.dtype.type(0))

    return list(map(cleared, source.output_names, outputs))


def errors_on(
    source: Source, feeds: Sequence[Feed], runs: Iterable[Outputs], expected: Iterable[Outputs]
) -> list[float]:
    """Returns each output's error over the runs on those feeds. Padding does not count."""
    ours, theirs = (
        [without_padding(source, *pair) for pair in zip(feeds, side, strict=True)]
        for side in (runs, expected)
    )
    return errors(ours, theirs)


def errors_of(source: Source, cases: Sequence[Case], runs: Iterable[Outputs]) -> list[float]:
    """Returns each output's error against the reference, with one run for each case."""
    feeds, expected = [x.inputs for x in cases], [x.expected.outputs for x in cases]
    return errors_on(source, feeds, runs, expected)


def require_within(
    source: Source, cases: Cases, runs: Iterable[Outputs | str], max_error: float
) -> float:
    """Returns the largest of the outputs' errors. A text in a run's place says why that failed."""
    outputs = []
    for run in runs:
        if isinstance(run, str):
            raise MismatchError(f"it fails on inputs that {cases.by} accepts ({run})")
        outputs.append(run)
    found = errors_of(source, cases.cases, outputs)
    for name, error in zip(source.output_names, found, strict=True):
        if error > max_error:
            raise OverBound(
                f"on {cases.cases[0].kind}, output {name!r} has a relative error of {error:.2g} "
                f"against that of {cases.by}, and the bound is {max_error:g}"
            )
    return max(found, default=0.0)
