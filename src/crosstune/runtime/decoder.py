"""A language model. It has sequences, and a `run` that takes and gives the past as ONNX does."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from collections.abc import Sequence as Items
from typing import Any, NamedTuple

import numpy as np

from ..arrays import Array, array_type
from ..errors import UsageError
from .artifact import ArtifactReader
from .cpu_engine import CpuEngine
from .model import Model, TensorInfo
from .sequence import Sequence, checked_tokens, require_room

_TOKENS, _MASK, _POSITIONS = "input_ids", "attention_mask", "position_ids"
_FIRST_CACHE = 4  # Among the inputs of a step.


class _Batch(NamedTuple):
    """What a run leaves, for one that goes on from its presents."""

    mask: Array
    presents: dict[str, Array]  # By the pasts' names. They are the start of the `buffers`.
    buffers: dict[str, Array]
    caches: list[list[Array]]  # For each row, a step's.


class Decoder(Model):
    def __init__(self, artifact: ArtifactReader, threads: int | None, *options: Any) -> None:
        self._step, self._manifest = Model(artifact, threads, *options), artifact.manifest
        self._about = about = artifact.manifest["decoder"]
        self._ranged = self._manifest | {"variants": [about]}
        self._inputs, self._outputs = (
            [TensorInfo(x["name"], tuple(x["shape"]), x["dtype"]) for x in about[side]]
            for side in ("inputs", "outputs")
        )
        self._input_types = [array_type(spec.dtype) for spec in self._inputs]
        self._output_numbers = {spec.name: number for number, spec in enumerate(self._outputs)}
        self._defaults, self.threads = {}, self._step.threads
        self._most_tokens, self._width = (
            self._step._inputs[0].shape[0][-1],
            self._step._outputs[0].shape[1],
        )
        self._page_tokens: int = about["page_tokens"]
        self._last: deque[_Batch] = deque(maxlen=1)

    @property
    def _is_on_gpu(self) -> bool:
        return False

    @property
    def shapes(self) -> list[dict[str, tuple[Any, ...]]]:
        return [{x.name: x.shape for x in self._inputs}]

    def sequence(self) -> Sequence:
        engine = self._step._engine
        assert isinstance(engine, CpuEngine)
        return Sequence(engine, self._about["context"], self._about["vocabulary"], self._width)

    def run(self, output_names: Items[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """The presents are read-only. Passed back as they are, they cost no copy."""
        wanted = self._wanted(output_names) if output_names else range(len(self._outputs))
        feed = self._checked(input_feed)
        tokens = checked_tokens(feed[_TOKENS], self._about["vocabulary"])
        pasts = {name: feed[name] for name in self._about["presents"]}
        (rows, count), past = tokens.shape, next(iter(pasts.values())).shape[2]
        require_room(past, count, self._about["context"])
        mask = feed[_MASK] != 0 if _MASK in feed else np.ones((rows, past + count), bool)
        if not (self._about["takes_padding"] or mask.all()):
            raise UsageError("This model takes no padding. Run each sequence at its own length.")
        places = np.broadcast_to(feed.get(_POSITIONS, np.arange(past, past + count)), tokens.shape)
        _, _, buffers, caches = self._resumed(pasts, mask[:, :past])
        logits = np.zeros((rows, count, self._width), np.float32)
        for row, own in enumerate(caches):
            held, new = int(mask[row, :past].sum()), np.flatnonzero(mask[row, past:])
            for done in range(0, len(new), self._most_tokens):
                part = new[done : done + self._most_tokens]
                feed = self._step_feed(tokens[row, part], places[row, part], held + done, own)
                logits[row, part] = self._step.run(None, feed)[0]
            pages, slots = divmod(held + np.arange(len(new)), self._page_tokens)
            for name, paged in self._paged(own).items():
                buffers[name][row, :, past + new] = paged[pages, slots]
        presents = {name: x[:, :, : past + count] for name, x in buffers.items()}
        for present in presents.values():
            present.flags.writeable = False
        self._last.append(_Batch(mask, presents, buffers, caches))
        found = {self._about["presents"][name]: x for name, x in presents.items()}
        specs = (self._outputs[number] for number in wanted)
        return [found.get(x.name, logits).astype(x.dtype, copy=False) for x in specs]

    def _checked(self, given: Mapping[str, Any]) -> dict[str, Array]:
        feed = {}
        for place, (spec, x) in enumerate(zip(self._inputs, self._values(given), strict=True)):
            is_ready = isinstance(x, np.ndarray) and x.dtype == self._input_types[place]
            feed[spec.name] = x if is_ready else self._array(place, x)
        rows, count = (*feed[_TOKENS].shape, 0, 0)[:2]
        past = (*feed[self._about["caches"][0][0]].shape, 0, 0, 0)[2]
        for name, shape, _ in self._inputs:
            length = past + count if name == _MASK else count
            needed = (rows, shape[1], past, shape[3]) if len(shape) == 4 else (rows, length)
            if feed[name].shape != needed or not rows * count:
                raise UsageError(
                    f"Input {name!r} has shape {feed[name].shape}. Give a batch of one token or "
                    f"more. For {rows} rows of {count} after {past}, that input is {needed}."
                )
        return feed

    def _resumed(self, pasts: Mapping[str, Array], mask: Array) -> _Batch:
        """The last run's, if those are its very presents, and else one that is filled with them."""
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
        for row, own in enumerate(caches):
            live = np.flatnonzero(mask[row])
            pages, slots = divmod(np.arange(len(live)), self._page_tokens)
            for name, paged in self._paged(own).items():
                held = pasts[name][row, :, live]
                if np.abs(held).max(initial=0) > np.finfo(paged.dtype).max:
                    raise UsageError(
                        f"Input {name!r} has values beyond the range of {paged.dtype}, which this "
                        "model never gives. Pass the presents of an earlier run."
                    )
                paged[pages, slots] = held
        return _Batch(mask, {}, buffers, caches)

    def _empty_caches(self) -> list[Array]:
        return [np.zeros(x.shape, x.dtype) for x in self._step._inputs[_FIRST_CACHE:]]

    def _paged(self, caches: Items[Array]) -> dict[str, Array]:
        """A view of each past, as [page][token][head][element]."""
        views, tokens = {}, self._page_tokens
        for (keys, values), cache in zip(self._about["caches"], caches, strict=True):
            ends = cache.shape[:2]
            views[keys] = cache[:, :, 0].reshape(*ends, -1, tokens).transpose(0, 3, 1, 2)
            views[values] = cache[:, :, 1].reshape(*ends, tokens, -1).transpose(0, 2, 1, 3)
        return views

    def _step_feed(
        self, tokens: Array, places: Array, past: int, caches: Items[Array]
    ) -> dict[str, Array]:
        lengths = (np.empty(n, bool) for n in (past + 1, len(tokens)))
        values = tokens, places.astype(np.int64), *lengths, *caches
        return {spec.name: x for spec, x in zip(self._step._inputs, values, strict=True)}

    def _probed(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        """In a first step on the feed's tokens."""
        if "probes" not in self._manifest["variants"][0]:
            return {}
        tokens = feed["tokens"][: self._most_tokens]
        places = np.arange(len(tokens))
        return self._step._probed(self._step_feed(tokens, places, 0, self._empty_caches()))
