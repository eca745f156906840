"""`generate`: text from a tuned language model, by its own tokenizer and template."""

from __future__ import annotations

import datetime
import json
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import jinja2.sandbox
import numpy as np
import tokenizers

from crosstune.arrays import Array
from crosstune.errors import ArtifactError, UsageError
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
        if not (chat := artifact.manifest["decoder"].get("chat")):
            raise UsageError(
                f"{path} has no tokenizer. Tune it with a {TOKENIZER} beside the model."
            )
        tokenizer, stops = _tokenizer(artifact.read(TOKENIZER)), set(chat["stop_tokens"])
        known = min(tokenizer.get_vocab_size(), artifact.manifest["decoder"]["vocabulary"])
        sequence = model_of(artifact).sequence()
    if not (ids := _encoded(prompt, tokenizer, chat, path)):
        raise UsageError("The prompt is empty. Give some text to go on from.")
    rng, stream = (
        np.random.default_rng(seed),
        tokenizers.decoders.DecodeStream(skip_special_tokens=True),
    )
    start = time.perf_counter()
    logits = sequence.extend(ids)
    prompt_s, steps_s = time.perf_counter() - start, 0.0
    made, shown, reason = list[int](), "", "stop_token"
    try:
        start = time.perf_counter()
        while (token := _sampled(logits[:known], temperature, rng)) not in stops:
            made.append(token)
            shown += (piece := stream.step(tokenizer, token) or "")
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
    text, steps = tokenizer.decode(made), sequence.length - len(ids)
    on_text(text.removeprefix(shown) if text.startswith(shown) else "")  # A character was cut off.
    rate = steps / steps_s if steps else None
    return Generation(text, made, len(ids), reason, len(ids) / prompt_s, rate)


def _tokenizer(stored: bytes) -> Any:
    try:
        return tokenizers.Tokenizer.from_buffer(stored)
    except Exception as error:  # It raises nothing narrower.
        raise ValueError(f"its {TOKENIZER}: {error}") from None


def _encoded(prompt: str, tokenizer: Any, chat: Mapping[str, Any], path: Path) -> list[int]:
    """A template writes the special tokens itself."""
    if chat["template"]:
        try:
            prompt = _rendered(prompt, chat)
        except Exception as error:  # A template can raise whatever Python can.
            raise ArtifactError(
                f"{path}: its chat template fails ({error}). Tune it with another."
            ) from None
    try:
        prompt.encode()
    except UnicodeError:
        raise UsageError("The prompt is not valid text. Give it in UTF-8.") from None
    return list(tokenizer.encode(prompt, add_special_tokens=not chat["template"]).ids)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _rendered(prompt: str, chat: Mapping[str, Any]) -> str:
    """With the settings and the functions that `transformers` gives a template."""
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = lambda x, **options: json.dumps(
        x, **{"ensure_ascii": False} | options
    )
    return sandbox.from_string(chat["template"]).render(
        chat["special_tokens"],
        messages=[{"role": "user", "content": prompt}],
        add_generation_prompt=True,
        raise_exception=_refuse,
        strftime_now=lambda form: datetime.datetime.now().strftime(form),
    )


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
