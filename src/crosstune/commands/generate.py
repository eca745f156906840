"""`generate`: text from a tuned language model, by its own tokenizer and template."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from crosstune.arrays import Array
from crosstune.commands.text_stream import TextStream
from crosstune.errors import ArtifactError, UsageError
from crosstune.frontend.decoder.prompts import TemplateFailure, prompt_ids
from crosstune.runtime.artifact import TOKENIZER, read_artifact
from crosstune.runtime.loading import model_of

_PART = 256


@dataclass(frozen=True)
class Generation:
    text: str
    token_ids: list[int]  # Without a stop token.
    prompt_tokens: int
    stop_reason: str  # "stop_token", "max_tokens", "context" or "interrupted".
    prompt_tokens_per_s: float
    tokens_per_s: float | None  # With the sampling. None if there was only the prompt to run.


def generate(
    path: Path,
    prompt: str,
    max_tokens: int,
    temperature: float,
    seed: int | None,
    on_text: Callable[[str], None],
) -> Generation:
    """A temperature of 0 takes the likeliest token. Ctrl-C ends the text where it is."""
    if not 0 <= temperature < math.inf:
        raise UsageError(f"The temperature must be 0 or more: {temperature}.")
    with read_artifact(path) as artifact:
        if "decoder" not in artifact.manifest:
            raise UsageError(f"{path} is not a language model with a cache. Tune a causal one.")
        if not artifact.has(TOKENIZER):
            raise UsageError(
                f"{path} has no tokenizer. Tune it with a {TOKENIZER} beside the model."
            )
        if not (chat := artifact.manifest["decoder"].get("chat")):
            raise UsageError(
                f"{path} was tuned without its tokenizer's settings, for the reason that `tune` "
                "gave. Tune it again with a `transformers` that can load them."
            )
        tokenizer, stops = _tokenizer(artifact.read(TOKENIZER)), set(chat["stop_tokens"])
        sequence = model_of(artifact).sequence()
    try:
        ids = prompt_ids(prompt, tokenizer, chat)
    except TemplateFailure as error:
        raise ArtifactError(
            f"{path}: its chat template fails ({error}). Tune it with another."
        ) from None
    if not ids:
        raise UsageError("The prompt is empty. Give some text to go on from.")
    # A model's vocabulary may be padded past the tokenizer's, whose ids may have gaps.
    known = max(tokenizer.get_vocab().values()) + 1
    rng = np.random.default_rng(seed)
    # An answer is a text of its own. A continuation joins the prompt, as with a space.
    stream = TextStream(tokenizer, [] if chat["template"] else ids)
    start = time.perf_counter()
    logits = sequence.extend(ids)
    prompt_s, steps_s = time.perf_counter() - start, 0.0
    made, text, reason = list[int](), "", "stop_token"
    try:
        start = time.perf_counter()
        while (token := _sampled(logits[:known], temperature, rng)) not in stops:
            made.append(token)
            text += (piece := stream.add(token))
            steps_s += time.perf_counter() - start
            on_text(piece)
            if len(made) == max_tokens or sequence.length == sequence.context:
                reason = "max_tokens" if len(made) == max_tokens else "context"
                break
            start = time.perf_counter()
            logits = sequence.extend(token)
        else:
            steps_s += time.perf_counter() - start
    except KeyboardInterrupt:
        reason = "interrupted"
    text += (piece := stream.finish())
    on_text(piece)
    steps = sequence.length - len(ids)
    rate = steps / steps_s if steps else None
    return Generation(text, made, len(ids), reason, len(ids) / prompt_s, rate)


def _tokenizer(stored: bytes) -> Any:
    try:
        return tokenizers.Tokenizer.from_buffer(stored)
    except Exception as error:  # It raises nothing narrower.
        raise ValueError(f"its {TOKENIZER}: {error}") from None


def _sampled(logits: Array, temperature: float, rng: np.random.Generator) -> int:
    if temperature < 1e-6:
        return int(logits.argmax())
    weights = np.exp((logits - logits.max()) * np.float32(1 / temperature))
    # A running sum is slow, so one over parts finds the part, and one within that the token.
    starts = np.arange(0, len(weights), _PART)
    start = starts[_drawn(np.add.reduceat(weights, starts), rng)]
    return int(start + _drawn(weights[start : start + _PART], rng))


def _drawn(weights: Array, rng: np.random.Generator) -> int:
    sums = np.cumsum(weights, dtype=np.float64)
    return min(int(np.searchsorted(sums, rng.random() * sums[-1], "right")), len(sums) - 1)
