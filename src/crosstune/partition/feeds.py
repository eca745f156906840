"""Inputs to watch a model on, of any type that ONNX has. Sizes that depend on data show on them."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from crosstune.arrays import resized
from crosstune.check.inputs import generated_inputs
from crosstune.frontend.source import Source, defaults_of
from crosstune.partition.graph_files import WholeGraph

Feed = dict[str, Any]

# How far along each range the sizes lie. Large ones would take long, and show no more.
_SHARES = 0.5, 0.62, 0.35, 0.72, 0.43, 0.22
_LARGEST_SETTING = 4  # A float input this small is taken for a setting, such as a speed.
_LENGTH = re.compile(r"len(gth)?s?$", re.IGNORECASE)
_WORDS = "the", "a", "cat", "Sat", "on", "1", "2.5"


def candidate_feeds(whole: WholeGraph, given: Sequence[Feed], seed: int) -> Iterator[Feed]:
    """First those that are like the given ones, or else ordinary. The model may refuse any."""
    source, rng = whole.source, np.random.default_rng(seed)
    sized = [source]
    if ranges := source.ranges:
        axes = range(len(ranges.values))
        shares = ([_SHARES[(n + a * n) % len(_SHARES)] for a in axes] for n in range(len(_SHARES)))
        sized = [source.at(ranges.between(own)) for own in shares]
        for own, real in zip(sized[1:], itertools.cycle(given), strict=False):
            cut = {x.name: resized(real[x.name], x.shape) for x in own.inputs if x.shape}
            yield _with_full_lengths(own, real | cut)
    declared, defaults = {x.name: x.type for x in whole.model.graph.input}, defaults_of(source)
    numeric = (replace(x, inputs=tuple(y for y in x.inputs if y.is_numeric)) for x in sized)
    streams = list(map(generated_inputs, numeric, itertools.count(seed)))
    for turn in itertools.count():
        own = sized[turn % len(sized)]
        if not (drawn := next(streams[turn % len(sized)], None)):
            return
        feed = drawn[1]
        for x in own.inputs:
            is_setting = x.dtype.startswith("float") and math.prod(x.shape) <= _LARGEST_SETTING
            if not x.is_numeric:
                feed[x.name] = _of_type(declared[x.name], x.shape or None, rng)
            elif is_setting and turn < len(_SHARES):
                feed[x.name] = np.asarray(rng.uniform(0.8, 1, x.shape), x.dtype)
        feed = _with_full_lengths(own, feed) if turn < len(_SHARES) else feed
        yield {x.name: defaults.get(x.name, feed[x.name]) for x in own.inputs}


def _with_full_lengths(source: Source, feed: Feed) -> Feed:
    """An input that is named as the length of a padded sequence says that none of it is padding."""
    longest = max((n for x in source.inputs if len(x.shape) > 1 for n in x.shape[-1:]), default=0)
    lengths = (x for x in source.inputs if _LENGTH.search(x.name) and "int" in x.dtype)
    full = (x for x in lengths if longest and x.is_numeric and len(x.shape) < 2)
    return feed | {x.name: np.full(x.shape, longest, x.dtype) for x in full}


def _of_type(kind: onnx.TypeProto, shape: Sequence[int] | None, rng: np.random.Generator) -> Any:
    if kind.HasField("optional_type"):
        return _of_type(kind.optional_type.elem_type, None, rng)
    if kind.HasField("sequence_type"):
        return [_of_type(kind.sequence_type.elem_type, None, rng) for _ in range(2)]
    if kind.HasField("map_type"):
        keys = _tensor(kind.map_type.key_type, [2], rng).tolist()
        values = _tensor(kind.map_type.value_type.tensor_type.elem_type, [2], rng).tolist()
        return dict(zip(keys, values, strict=True))
    dims = [dim.dim_value or 2 for dim in kind.tensor_type.shape.dim]
    return _tensor(kind.tensor_type.elem_type, dims if shape is None else shape, rng)


def _tensor(code: int, shape: Sequence[int], rng: np.random.Generator) -> Any:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(code)
    values = rng.choice(_WORDS, shape) if dtype.kind == "O" else rng.uniform(1, 4, shape)
    return np.asarray(values).astype(dtype)
