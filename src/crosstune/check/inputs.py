"""Made-up inputs for checking a model: valid for it, and of kinds that expose different faults."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from crosstune.arithmetic import ceil_div
from crosstune.arrays import Array
from crosstune.check.uses import InputUses
from crosstune.frontend.source import Source, TensorSpec
from crosstune.kernel.types import Shape

Draw = Callable[[np.random.Generator, Shape], Array]

# Integers of no known purpose stay small and positive, so that they are safe as divisors too.
_PLAIN_INTEGERS = (1, 10)
_FLAT_AREAS = 4
_MIXTURES = 12


def _noise(rng: np.random.Generator, shape: Shape) -> Array:
    return rng.standard_normal(shape, np.float32)


def _flat(rng: np.random.Generator, shape: Shape) -> Array:
    """A few stretches of one value each, and then a little noise."""
    size = math.prod(shape)
    levels = rng.uniform(0.2, 1, _FLAT_AREAS).astype(np.float32)
    values = np.repeat(levels, ceil_div(size, _FLAT_AREAS))[:size]
    values[size - size // 8 :] = rng.random(size // 8, np.float32)
    return values.reshape(shape)


# In the order of their worth, since a slow model gets only the first few.
KINDS: dict[str, Draw] = {
    "noise": _noise,
    "positive values": lambda rng, shape: 0.05 + 0.9 * rng.random(shape, np.float32),
    "flat areas": _flat,
    "a large mean": lambda rng, shape: 200 + _noise(rng, shape),
    "tiny values": lambda rng, shape: 1e-4 * _noise(rng, shape),
}
ORDINARY_KINDS = 3  # The first ones. The others have sizes that no half type is meant for.
_OTHER_DOMAINS: list[Draw] = [
    *(KINDS[name] for name in ("positive values", "a large mean")),
    lambda rng, shape: 1.05 + rng.random(shape, np.float32),
    lambda rng, shape: -0.05 - 0.9 * rng.random(shape, np.float32),
]


def sample_inputs(source: Source, seed: int) -> dict[str, Array]:
    """Noise for each input, the same for the same seed. Reads no weights."""
    return next(generated_inputs(source, seed))[1]


def generated_inputs(source: Source, seed: int) -> Iterator[tuple[str, dict[str, Array]]]:
    """One set of each of `KINDS`, and then mixtures, for inputs that each have a domain."""
    uses, rng = InputUses(source), np.random.default_rng(seed)
    for kind, draw in KINDS.items():
        yield kind, {x.name: _sample(uses, x, rng, draw) for x in source.inputs}
    for _ in range(_MIXTURES):
        draws = (_OTHER_DOMAINS[rng.integers(len(_OTHER_DOMAINS))] for _ in source.inputs)
        pairs = zip(source.inputs, draws, strict=True)
        yield "mixed values", {x.name: _sample(uses, x, rng, draw) for x, draw in pairs}


def _sample(uses: InputUses, spec: TensorSpec, rng: np.random.Generator, draw: Draw) -> Array:
    return np.asarray(_values(uses, spec, rng, draw)).astype(spec.dtype, copy=False)


def _values(uses: InputUses, spec: TensorSpec, rng: np.random.Generator, draw: Draw) -> Array:
    if spec.fixed is not None:
        return np.reshape(spec.fixed, spec.shape)
    kind = np.dtype(spec.dtype).kind
    largest = np.iinfo(spec.dtype).max if kind in "iu" else 2 if kind == "b" else 2**24
    if limits := list(uses.index_limits(spec.name)):
        return rng.integers(0, max(1, min(*limits, largest)), spec.shape)
    if kind in "iu" and (limits := list(uses.length_limits(spec))):
        lengths = np.asarray(rng.integers(1, min(*limits, largest), spec.shape, endpoint=True))
        if uses.has_starts(spec):
            ends, starts = np.split(lengths, 2)
            starts[:] = rng.integers(0, ends)
        return lengths
    if kind == "b" or uses.is_mask(spec):
        return (_padding_mask if draw is _noise else _mask_with_holes)(spec.shape, rng)
    if spec.dtype == "uint8":
        return 255 * _flat(rng, spec.shape) if draw is _flat else rng.integers(0, 256, spec.shape)
    return rng.integers(*_PLAIN_INTEGERS, spec.shape) if kind in "iu" else draw(rng, spec.shape)


def _padding_mask(shape: Shape, rng: np.random.Generator) -> Array:
    """Ones, then zeros over up to a quarter of each row. No row is all padding."""
    if not shape or shape[-1] < 2:
        return np.ones(shape, np.bool_)
    length = shape[-1]
    padded = rng.integers(1, max(1, length // 4), (*shape[:-1], 1), endpoint=True)
    return np.arange(length) < length - padded


def _mask_with_holes(shape: Shape, rng: np.random.Generator) -> Array:
    """Zeros anywhere, but not all through a row of several values."""
    draws = np.asarray(rng.random(shape))
    if not shape or shape[-1] < 2:
        return np.asarray(draws > 0.4)
    return np.asarray((draws > 0.4) | (draws == draws.max(axis=-1, keepdims=True)))
