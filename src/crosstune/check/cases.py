"""Chooses the inputs that a model is checked on, and says if they would show nothing."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from crosstune.arrays import Array
from crosstune.check.inputs import KINDS, generated_inputs
from crosstune.check.reference import Expected, Feed, Reference, open_part, part_of
from crosstune.errors import ModelError
from crosstune.frontend.shapes import format_shape
from crosstune.frontend.source import Source
from crosstune.frontend.walks import following
from crosstune.kernel.types import Shape

GIVEN, TEXT = "the given inputs", "real text"
_MAY_LEAVE_THE_FINITE = frozenset(
    {"Acos", "Acosh", "Asin", "Atanh", "Cosh", "Div", "Exp", "Expm1", "Log", "Log1p", "Pow"}
    | {"Reciprocal", "ReduceLogSum", "ReduceProd", "Sinh", "Sqrt"}
)
_MOST_BYTES = 1 << 30  # Of the inputs and outputs that are kept.


class Case(NamedTuple):
    kind: str
    inputs: Feed
    expected: Expected


class Cases(NamedTuple):
    cases: Sequence[Case]
    blind_spot: str | None  # Why matching all of them would prove nothing, if so.
    first_s: float  # What it took the reference to load the model and run it once.
    are_real: bool = False  # They are the user's inputs, or real text.

    @property
    def by(self) -> str:
        return self.cases[0].expected.by


def kind_of(shapes: Iterable[Shape]) -> str:
    """Names a case by its inputs' shapes."""
    return "inputs of " + ", ".join(dict.fromkeys(map(format_shape, shapes)))


def given_cases(source: Source, feeds: Sequence[Feed], threads: int, kind: str = GIVEN) -> Cases:
    varying, reference, start = (
        _varying_outputs(source),
        Reference(source, threads),
        time.monotonic(),
    )
    cases = [Case(kind, feeds[0], reference(feeds[0]))]
    first_s = time.monotonic() - start
    cases += [Case(kind, feed, reference(feed)) for feed in feeds[1:]]
    for number, name in enumerate(source.output_names):
        outputs = [case.expected.outputs[number] for case in cases]
        if name in varying and outputs[0].size and not any(map(_is_finite, outputs)):
            return Cases(cases, f"output {name!r} is not finite on {kind}", first_s, True)
    return Cases(cases, None, first_s, True)


def generated_cases(
    source: Source, seed: int, threads: int, seconds: float, kinds: int = len(KINDS)
) -> Cases:
    """One of each of the first kinds that the reference accepts, and more while they show nothing.

    Once they show something, it stops early when the runs after the first have taken `seconds`.
    """
    reference, varying = Reference(source, threads), _varying_outputs(source)
    cases: list[Case] = []
    refusals, blind_spot, first_s, size_bytes = [], None, 0.0, 0
    for number, (kind, inputs) in enumerate(generated_inputs(source, seed), 1):
        start = time.monotonic()
        try:
            cases.append(Case(kind, inputs, reference(inputs)))
        except ModelError as error:  # A float may end up as an index, say.
            if not reference.is_open:
                raise
            refusals.append(error)
            continue
        seconds -= (time.monotonic() - start) if first_s else 0
        first_s = first_s or time.monotonic() - start
        size_bytes += sum(x.nbytes for x in (*inputs.values(), *cases[-1].expected.outputs))
        blind_spot = _blind_spot(source.output_names, varying, cases)
        enough = number >= kinds or seconds <= 0 or size_bytes > _MOST_BYTES
        if enough and not blind_spot:
            break
    if not cases:
        raise refusals[0]
    return Cases(cases, blind_spot, first_s)


def within_domain(source: Source, cases: Cases) -> list[Case] | None:
    """The generated cases on which all stays finite inside the model, if those show enough."""
    nodes = part_of(source).graph.node
    inner = [node.output[0] for node in nodes if node.op_type in _MAY_LEAVE_THE_FINITE]
    shown = replace(source, output_names=tuple(dict.fromkeys([*source.output_names, *inner])))
    kept: list[Case] = []
    with contextlib.suppress(Exception):  # If the reference cannot tell, no case is excused.
        run = open_part(shown, part_of(shown), cases.by)
        kept = [case for case in cases.cases if all(np.isfinite(x).all() for x in run(case.inputs))]
    blind = not kept or _blind_spot(source.output_names, _varying_outputs(source), kept)
    return None if blind else kept


def _varying_outputs(source: Source) -> set[str]:
    """Those that depend on the values of an input."""
    inputs = (spec.name for spec in source.inputs if spec.fixed is None)
    return following(part_of(source).graph.node, inputs).intersection(source.output_names)


def _is_finite(output: Array) -> bool:
    """Infinities may be a mask's, and so may be most of it."""
    return bool(np.isfinite(output).any() and 2 * np.isnan(output).sum() < output.size)


def _blind_spot(
    names: Sequence[str], varying: Collection[str], cases: Sequence[Case]
) -> str | None:
    """Every float output has to vary. A label may not, as long as something does."""
    unseen, others = [], False
    for number, name in enumerate(names):
        outputs = [case.expected.outputs[number] for case in cases]
        if name not in varying or not outputs[0].size:
            continue
        if not (finite := [x[np.isfinite(x)] for x in outputs if _is_finite(x)]):
            return f"no generated input makes output {name!r} finite"
        if min(x.min() for x in finite) < max(x.max() for x in finite):
            others = True
        elif outputs[0].dtype.kind == "f":
            return f"no generated input makes output {name!r} vary"
        else:
            unseen.append(name)
    return f"no generated input makes output {unseen[0]!r} vary" if unseen and not others else None
