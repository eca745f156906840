"""Runs a language model: through sequences, or by a `run` that takes and gives the cache.

The native code is one *step*, which reads some tokens of one sequence and extends its paged cache.
ONNX passes a cache in as *pasts* and gets it back as *presents*, so `run` copies between the two.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from collections.abc import Sequence as Items
from typing import Any, NamedTuple

import numpy as np

from ..arrays import Array
from ..errors import UsageError
from .artifact import ArtifactReader
from .cpu_engine import CpuEngine
from .model import Executor
from .native_executor import NativeExecutor
from .sequence import Sequence, checked_tokens, require_room
from .signature import Signature

_TOKENS, _MASK, _POSITIONS = "input_ids", "attention_mask", "position_ids"
_FIRST_CACHE = 4  # Among the inputs of a step.


class _Batch(NamedTuple):
    """The state after a run, which the next run reuses if it is given these same presents."""

    mask: Array
    presents: dict[str, Array]  # By the pasts' names. They are the start of the `buffers`.
    buffers: dict[str, Array]
    caches: list[list[Array]]  # For each row of the batch, the paged caches that a step takes.


class LanguageExecutor(Executor):
    def __init__(
        self, artifact: ArtifactReader, threads: int | None, streams: int, shared: bool | None
    ) -> None:
        self._step = step = NativeExecutor(artifact, threads, streams, shared)
        self._about = artifact.manifest["decoder"]
        super().__init__(Signature([self._about]), step.threads)
        self._most_tokens = step.signature.inputs[0].shape[0][-1]  # In one step.
        self._logit_count = step.signature.outputs[0].shape[1]  # For one token.
        self._page_tokens: int = self._about["page_tokens"]
        self._last: deque[_Batch] = deque(maxlen=1)

    def sequence(self) -> Sequence:
        engine, about = self._step.engine, self._about
        assert isinstance(engine, CpuEngine)
        return Sequence(engine, about["context"], about["vocabulary"], self._logit_count)

    def run(self, values: Items[Any], wanted: Items[int]) -> list[Any]:
        """The presents are read-only. Passed back as they are, they cost no copy."""
        feed = self._checked(values)
        tokens = checked_tokens(feed[_TOKENS], self._about["vocabulary"])
        pasts = {name: feed[name] for name in self._about["presents"]}
        (rows, count), past = tokens.shape, next(iter(pasts.values())).shape[2]
        require_room(past, count, self._about["context"])
        mask = feed[_MASK] != 0 if _MASK in feed else np.ones((rows, past + count), bool)
        if not (self._about["takes_padding"] or mask.all()):
            raise UsageError("This model takes no padding. Run each sequence at its own length.")
        places = np.broadcast_to(feed.get(_POSITIONS, np.arange(past, past + count)), tokens.shape)
        _, _, buffers, caches = self._resumed(pasts, mask[:, :past])
        logits = np.zeros((rows, count, self._logit_count), np.float32)
        for row, row_caches in enumerate(caches):
            held, new = int(mask[row, :past].sum()), np.flatnonzero(mask[row, past:])
            for done in range(0, len(new), self._most_tokens):
                part = new[done : done + self._most_tokens]
                inputs = _step_inputs(tokens[row, part], places[row, part], held + done, row_caches)
                logits[row, part] = self._step.run(inputs, [0])[0]
            pages, slots = divmod(held + np.arange(len(new)), self._page_tokens)
            for name, paged in self._paged(row_caches).items():
                buffers[name][row, :, past + new] = paged[pages, slots]
        presents = {name: x[:, :, : past + count] for name, x in buffers.items()}
        for present in presents.values():
            present.flags.writeable = False
        self._last.append(_Batch(mask, presents, buffers, caches))
        found = {self._about["presents"][name]: x for name, x in presents.items()}
        specs = (self.signature.outputs[number] for number in wanted)
        return [found.get(x.name, logits).astype(x.dtype, copy=False) for x in specs]

    def _checked(self, values: Items[Any]) -> dict[str, Array]:
        """Checks types and shapes. A strided array is not copied, since every present is one."""
        signature, feed = self.signature, {}
        for place, (spec, x) in enumerate(zip(signature.inputs, values, strict=True)):
            is_ready = isinstance(x, np.ndarray) and x.dtype == signature.input_types[place]
            feed[spec.name] = x if is_ready else signature.array(place, x)
        rows, count = (*feed[_TOKENS].shape, 0, 0)[:2]
        past = (*feed[self._about["caches"][0][0]].shape, 0, 0, 0)[2]
        for name, shape, _ in signature.inputs:
            length = past + count if name == _MASK else count
            needed = (rows, shape[1], past, shape[3]) if len(shape) == 4 else (rows, length)
            if feed[name].shape != needed or not rows * count:
                raise UsageError(
                    f"Input {name!r} has shape {feed[name].shape}. Give a batch of one token or "
                    f"more. For {rows} rows of {count} after {past}, that input is {needed}."
                )
        return feed

    def _resumed(self, pasts: Mapping[str, Array], mask: Array) -> _Batch:
        """Returns the last run's state if the pasts are its presents, or else builds a state."""
        try:
            last = self._last.pop()
            if all(x is last.presents[n] for n, x in pasts.items()) and (last.mask == mask).all():
                return last
        except IndexError:
            pass
        caches, buffers = [self._empty_caches() for _ in mask], {}
        for name, x in pasts.items():
            buffers[name] = np.zeros((*x.shape[:2], self._about["context"], x.shape[3]), x.dtype)
            buffers[name][:, :, : x.shape[2]] = x
        for row, row_caches in enumerate(caches):
            live = np.flatnonzero(mask[row])
            pages, slots = divmod(np.arange(len(live)), self._page_tokens)
            for name, paged in self._paged(row_caches).items():
                held = pasts[name][row, :, live]
                if np.abs(held).max(initial=0) > np.finfo(paged.dtype).max:
                    raise UsageError(
                        f"Input {name!r} has values beyond the range of {paged.dtype}, which this "
                        "model never gives. Pass the presents of an earlier run."
                    )
                paged[pages, slots] = held
        return _Batch(mask, {}, buffers, caches)

    def _empty_caches(self) -> list[Array]:
        return [np.zeros(x.shape, x.dtype) for x in self._step.signature.inputs[_FIRST_CACHE:]]

    def _paged(self, caches: Items[Array]) -> dict[str, Array]:
        """Returns a view of each past in the caches, as [page][token][head][element]."""
        views, tokens = {}, self._page_tokens
        for (keys, values), cache in zip(self._about["caches"], caches, strict=True):
            ends = cache.shape[:2]
            views[keys] = cache[:, :, 0].reshape(*ends, -1, tokens).transpose(0, 3, 1, 2)
            views[values] = cache[:, :, 1].reshape(*ends, tokens, -1).transpose(0, 2, 1, 3)
        return views

    def probe(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        """Returns the probed values of a first step on the feed's "tokens"."""
        if "probes" not in self._step.signature.variants[0]:
            return {}
        tokens = feed["tokens"][: self._most_tokens]
        inputs = _step_inputs(tokens, np.arange(len(tokens)), 0, self._empty_caches())
        names = (x.name for x in self._step.signature.inputs)
        return self._step.probe(dict(zip(names, inputs, strict=True)))


def _step_inputs(tokens: Array, places: Array, past: int, caches: Items[Array]) -> list[Array]:
    """A step reads two of its sizes from the lengths of inputs that hold nothing."""
    lengths = (np.empty(n, bool) for n in (past + 1, len(tokens)))
    return [tokens, places.astype(np.int64), *lengths, *caches]
