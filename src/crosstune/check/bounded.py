"""The inputs that a model below float32 is judged on: the user's, real text, or generated ones."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

from crosstune.check.cases import TEXT, Cases, generated_cases, given_cases
from crosstune.check.inputs import ORDINARY_KINDS
from crosstune.check.reference import Feed
from crosstune.check.sizes import cases_at_other_sizes, cut_to_size
from crosstune.check.text import TextInputs, tokenizer_of
from crosstune.errors import ModelError
from crosstune.frontend.ranges import Point
from crosstune.frontend.source import Source

HELD_BACK, CHOOSING = range(2)  # The halves of the text.
_TEXT_TOKENS, _FEWEST_TEXTS, _MOST_TEXTS = 4096, 2, 16  # Of each half, and its feeds.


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
        """Yields cases at the ends of the ranges, and at odd sizes between."""
        feeds = self._text(HELD_BACK).feeds if not real and self._tokenizer else cut_to_size(real)
        return cases_at_other_sizes(
            self._source, flops, feeds, self._seed, self._threads, True, must_run
        )
