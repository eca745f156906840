"""The text that a language model is checked on, and the calls that it is read in."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np

from crosstune.arrays import Array
from crosstune.check.text import usual_text
from crosstune.errors import UsageError
from crosstune.graph.decoder.step import MOST_TOKENS
from crosstune.measure.language import Script

_PASSAGES, _SCORED = 3, 160  # On each side, and the tokens at each one's end that count.
_LONGEST_FLOPS = 6e11  # Of the reference, on the long passage.
_MOST_CHARACTERS = 400_000
# Calls from the start of the long passage, over the edges of pages and of a step, and to its end.
_OPENING = 27, *[1] * 40, 2, 3, 5, 9, 17, 40, 90, MOST_TOKENS + 7, 1, 1
_ENDING = *[1] * 8, 4, 30, 1
_MOST_WANTED = 12  # Of each such call.


class Scripts(NamedTuple):
    choosing: list[Script]  # For calibration and for the choice of precisions.
    checking: list[Script]  # From other text. The first has calls of every size.
    is_real: bool


def scripts_for(
    tokenizer: Any, text: str | None, about: dict[str, Any], flops: int, seed: int
) -> Scripts:
    """`flops` are those of one token. With no tokenizer, the tokens are random."""
    context, rng = about["context"], np.random.default_rng(seed)
    short = min(context, MOST_TOKENS)
    long = min(context, max(int(_LONGEST_FLOPS / max(flops, 1)), MOST_TOKENS + 64))
    opening, tokens = (
        list[int](),
        rng.integers(about["vocabulary"], size=4 * (long + _PASSAGES * short)),
    )
    if tokenizer:
        marked, plain = (tokenizer.encode("a", add_special_tokens=x).ids for x in (True, False))
        opening = marked[: marked.index(plain[0])] if plain else []
        ids = tokenizer.encode(
            (text or usual_text())[:_MOST_CHARACTERS], add_special_tokens=False
        ).ids
        tokens = np.array([x for x in ids if x < about["vocabulary"]], np.int64)
        if len(tokens) < 2 * short:
            raise UsageError(
                f"The text to calibrate on has {len(tokens)} tokens. Give {2 * short} or more."
            )

    def passages(own: Array, length: int, count: int) -> list[Array]:
        starts = rng.integers(max(len(own) - length, 0) + 1, size=count)
        return [np.array([*opening, *np.resize(own[n:], length)][:length]) for n in starts]

    def plain_scripts(own: Array, count: int) -> list[Script]:
        wanted = np.arange(short)[-_SCORED:]
        return [Script(x, np.array([short]), wanted) for x in passages(own, short, count)]

    choosing, checking = np.array_split(tokens, 2)
    varied = _varied(*passages(checking, long, 1))
    others = plain_scripts(checking, _PASSAGES - 1)
    return Scripts(plain_scripts(choosing, _PASSAGES), [varied, *others], bool(tokenizer))


def _varied(tokens: Array) -> Script:
    last = (len(tokens) - n for n in itertools.accumulate(reversed(_ENDING), initial=0))
    stops = sorted({n for n in (*itertools.accumulate(_OPENING), *last) if 0 < n <= len(tokens)})
    wanted = [n for ends in itertools.pairwise([0, *stops]) for n in range(*ends)[-_MOST_WANTED:]]
    return Script(tokens, np.array(stops), np.array(wanted))


def in_whole_steps(script: Script) -> Script:
    length = len(script.tokens)
    return script._replace(stops=np.array([*range(MOST_TOKENS, length, MOST_TOKENS), length]))
