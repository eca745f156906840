"""The inputs that a model below float32 is judged on: the user's, real text, or generated ones."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

from crosstune.arithmetic import ceil_div
from crosstune.arrays import resized
from crosstune.check.cases import TEXT, Case, Cases, generated_cases, given_cases
from crosstune.check.inputs import ORDINARY_KINDS, sample_inputs
from crosstune.check.reference import Feed, Reference
from crosstune.check.sizes import points_to_check
from crosstune.check.text import TextInputs, tokenizer_of
from crosstune.errors import ModelError
from crosstune.frontend.ranges import Point
from crosstune.frontend.shapes import format_shape
from crosstune.frontend.source import Source

HELD_BACK, CHOOSING = range(2)  # The halves of the text.
_TEXT_TOKENS, _FEWEST_TEXTS, _MOST_TEXTS = 4096, 2, 16  # Of each half, and its feeds.
# The relative error of a few numbers is mostly chance, so a small output is run several times.
_LEAST_VALUES, _MOST_RUNS, _MOST_FLOPS = 32, 8, 2e10


class BoundedCases:
    """Makes the cases that precisions are chosen on, and the other ones that are held back."""

    def __init__(self, source: Source, seed: int, threads: int) -> None:
        self._source, self._seed, self._threads = source, seed, threads

    @cached_property
    def _tokenizer(self) -> Any:
        return tokenizer_of(self._source)

    def _text(self, half: int) -> TextInputs:
        return TextInputs(self._source, self._tokenizer, half, self._seed)

    def choosing(self, real: Sequence[Feed]) -> Cases:
        return self._cases(real, CHOOSING)

    def held_back(self, real: Sequence[Feed]) -> Cases:
        return self._cases(real, HELD_BACK)

    def _cases(self, real: Sequence[Feed], half: int) -> Cases:
        source, threads = self._source, self._threads
        if real:
            return given_cases(source, real, threads)
        return self.on_text(half) or generated_cases(
            source, self._seed + half, threads, math.inf, ORDINARY_KINDS
        )

    def on_text(self, half: int) -> Cases | None:
        """Returns cases from that half of the text, if the model takes text."""
        if not self._tokenizer:
            return None
        count = _TEXT_TOKENS // math.prod(self._source.inputs[0].shape)
        count = min(max(count, _FEWEST_TEXTS), _MOST_TEXTS)
        feeds = list(itertools.islice(self._text(half).feeds(self._source), count))
        try:
            return given_cases(self._source, feeds, self._threads, TEXT)
        except ModelError:  # The tokenizer that lies beside it is another model's.
            self._tokenizer = None
            return None

    def at_other_sizes(
        self, real: Sequence[Feed], flops: Callable[[Point], int], must_run: bool = True
    ) -> Iterator[tuple[Source, Cases]]:
        """Yields cases at the ends of the ranges, and at odd sizes between.

        Real inputs are cut or repeated to each size. Where that fails, generated ones stand in.
        A size at which the reference refuses those too is left out, unless the model `must_run`.
        """
        reference = Reference(self._source, self._threads)
        text = self._text(HELD_BACK) if not real and self._tokenizer else None
        for point in points_to_check(self._source, flops):
            sized, cases = self._source.at(point), None
            most = min(_MOST_RUNS, int(_MOST_FLOPS // max(flops(point), 1)))
            if real or text:
                cut = ({x.name: resized(y[x.name], x.shape) for x in sized.inputs} for y in real)
                with contextlib.suppress(ModelError):
                    cases = _enough(sized, text.feeds(sized) if text else cut, reference, most)
            generated = (sample_inputs(sized, seed) for seed in itertools.count(self._seed))
            try:
                yield sized, cases or _enough(sized, generated, reference, most)
            except ModelError as error:
                if must_run:
                    raise ModelError(
                        f"{error} That was on {_name(sized)}, so the ranges may be too wide."
                    ) from None


def _name(source: Source) -> str:
    return "inputs of " + ", ".join(dict.fromkeys(format_shape(x.shape) for x in source.inputs))


def _enough(source: Source, feeds: Iterator[Feed], reference: Reference, most: int) -> Cases:
    """Runs the first feed, and up to `most` in all while any output has too few values."""
    name = _name(source)
    cases = [Case(name, first := next(feeds), reference(first))]
    sizes = (getattr(output, "size", 0) for output in cases[0].expected.outputs)
    fewest = min(filter(None, sizes), default=_LEAST_VALUES)
    more = max(min(ceil_div(_LEAST_VALUES, fewest), most) - 1, 0)
    cases += [Case(name, feed, reference(feed)) for feed in itertools.islice(feeds, more)]
    return Cases(cases, None, 0.0)
