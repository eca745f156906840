"""`bench --against`: checks a loaded model against the one that it was tuned from."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from crosstune.arrays import Array
from crosstune.check import accuracy, reference
from crosstune.check.bounded import BoundedCases
from crosstune.check.cases import generated_cases, given_cases
from crosstune.check.inputs import KINDS, ORDINARY_KINDS
from crosstune.check.loaded import judge_model
from crosstune.check.reference import Feed
from crosstune.errors import MismatchError, UsageError
from crosstune.frontend.source import Source, defaults_of, open_model
from crosstune.partition.checking import judge_parts, whole_error
from crosstune.runtime.manifest import accuracy_of
from crosstune.runtime.model import Model

_CHECKING_S = 6.0
_OTHER_MODEL = "Give --against the model that was tuned."


class Checked(NamedTuple):
    feed: dict[str, Array]  # One that it ran on.
    by: str | None  # Whose outputs it matched.
    error: float | None  # If it has a bound, and the inputs were real.
    onnxruntime_call: Callable[[], object] | None


def checked(
    path: Path, model: Model, against: str, sample: Feed, real: Sequence[Feed], threads: int
) -> Checked:
    """Checks it on the `real` feeds, or else on others of the sample's shapes."""
    shapes = {name: x.shape for name, x in sample.items() if hasattr(x, "shape")}
    try:
        source = open_model(against, shapes, sample, lenient=model.is_in_parts)
        real = [defaults_of(source) | dict(feed) for feed in real]
        feed, by, error, blind_spot = _judged(model, source, sample, real, threads)
    except UsageError as failure:
        raise UsageError(
            f"{path} and {against} differ in their inputs or outputs. {failure} {_OTHER_MODEL}"
        ) from None
    except MismatchError as failure:
        is_unlike = real and isinstance(failure, accuracy.OverBound)
        remedy = " If it is, tune it again with these inputs in --calibrate." if is_unlike else ""
        raise MismatchError(f"{path}: {failure}. {_OTHER_MODEL}{remedy}") from None
    if blind_spot:
        warnings.warn(f"{path} is not checked: {blind_spot}.", stacklevel=1)
    is_timed = by != reference.EVALUATOR
    call = reference.onnxruntime_call(source, feed, threads) if is_timed else None
    return Checked(dict(feed), None if blind_spot else by, error, call)


def _judged(
    model: Model, source: Source, sample: Feed, real: Sequence[Feed], threads: int
) -> tuple[Feed, str, float | None, str | None]:
    """Returns a feed that it ran on, the reference, the error, and why nothing showed, if so."""
    stored, feed, by, error = accuracy_of(model.manifest), sample, reference.RUNTIME, None
    are_real, blind_spot = bool(real), None
    try:
        if model.is_in_parts:
            judge_parts(model, source, sample, threads)
            if real and stored.max_error:
                error = whole_error(model, source, real, threads, stored.max_error)
        else:
            if stored.max_error:
                cases = BoundedCases(source, 0, threads).held_back(real)
            elif real:
                cases = given_cases(source, real, threads)
            else:
                kinds = ORDINARY_KINDS if source.precision == "int8" else len(KINDS)
                cases = generated_cases(source, 0, threads, _CHECKING_S, kinds)
            feed, by, are_real = cases.cases[0].inputs, cases.by, cases.are_real
            blind_spot = cases.blind_spot
            by, error = judge_model(model, source, cases, stored.max_error)
    except accuracy.OverBound:
        if are_real or stored.error_inputs != "real":
            raise
        blind_spot = (
            "it was tuned on real inputs, and generated ones are unlike them. Give --inputs"
        )
    return feed, by, error if are_real else None, blind_spot
