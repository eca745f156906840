"""Runs and times a language model, wherever it is."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from crosstune.arrays import Array, with_pasts_of
from crosstune.runtime.model import Model
from crosstune.runtime.sequence import Sequence

_PROMPT, _STEPS, _FEWEST_ROUNDS = 256, 64, 3
LATE = "length of the past"  # Its key marks a feed for `late_feed`, of which only logits are kept.


class Script(NamedTuple):
    """How a sequence is to read some tokens. As a dict, it is a feed."""

    tokens: Array
    stops: Array  # The sequence's length after each call.
    wanted: Array  # The tokens whose logits are kept, by their places.


class Rates(NamedTuple):
    """Of a prompt, and of the single tokens after it."""

    prompt_tokens: int
    prompt_tokens_per_s: float
    tokens_per_s: float


def follow(model: Model, feed: Mapping[str, Array]) -> Array:
    (tokens, stops, wanted), sequence, rows = Script(**feed), model.sequence(), []
    for stop in stops.tolist():
        places = wanted[(wanted >= sequence.length) & (wanted < stop)]
        first = int(places.min(initial=stop - 1))
        logits = sequence.extend_keeping(tokens[sequence.length : stop], stop - first)
        rows.append(logits[places - first])
    return np.concatenate(rows)


def late_feed(feed: Mapping[str, Array]) -> dict[str, Array]:
    """Returns a feed of `run` whose short pasts are repeated to the length under `LATE`."""
    return with_pasts_of(feed[LATE].item(), {n: x for n, x in feed.items() if n != LATE})


def rates(model: Model, seconds: float) -> Rates:
    sequence, deadline = model.sequence(), time.monotonic() + seconds
    prompt = max(min(_PROMPT, sequence.context * _PROMPT // (_PROMPT + _STEPS)), 1)
    count = min(prompt + _STEPS, sequence.context)
    tokens = np.random.default_rng(0).integers(model.manifest["decoder"]["vocabulary"], size=count)
    prompts_s, steps_s = list[float](), list[float]()
    while len(prompts_s) < _FEWEST_ROUNDS or time.monotonic() < deadline:
        sequence.rewind(0)
        start = time.perf_counter()
        sequence.extend(tokens[:prompt])
        prompts_s.append((middle := time.perf_counter()) - start)
        for token in tokens[prompt:]:
            sequence.extend(token)
        steps_s.append((time.perf_counter() - middle) / (count - prompt))
        if prompts_s[-1] > seconds:
            break
    return Rates(prompt, prompt / statistics.median(prompts_s), 1 / statistics.median(steps_s))


def short_exchange(sequence: Sequence) -> None:
    """A prompt and an answer, which take about as long as each other."""
    sequence.rewind(0)
    sequence.extend([0] * min(_PROMPT // 2, sequence.context // 2))
    for _ in range(min(_STEPS // 4, sequence.context // 2)):
        sequence.extend(0)
