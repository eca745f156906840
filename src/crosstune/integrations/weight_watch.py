"""Tells whether PyTorch's weights still hold the values that were built into a tuned model.

A tensor's version counter misses fused optimisers, batch norm's statistics, `.data` and whatever
was made under `inference_mode`. So its memory is marked as copy-on-write, with no copy kept.
PyTorch takes that mark off before it writes by any route, and a call only has to look at the marks.
Some reads take it off too, such as `torch.save`, so a digest then decides.
"""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch

_MOST_READ_WHOLE = 4096  # Elements, which covers a norm's statistics.
_SAMPLES = 256
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# Graphs share weights, and one that marks a weight again must not hide a write from the others.
_markings: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()


class WeightWatch:
    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._weights = [_Watched(weight) for weight in weights]
        if not all(weight.marked for weight in self._weights):
            warnings.warn(
                "Some weights lie in shared memory, a mapped file or a NumPy array, where "
                "crosstune can miss a change to a few of their values. After such a change, call "
                "torch.compiler.reset().",
                stacklevel=1,
            )

    def has_changed(self) -> bool:
        return not all(weight.is_untouched() or weight.has_its_values() for weight in self._weights)


class _Watched:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self._digest = tensor, _digest(tensor)
        self._start()

    def _start(self) -> None:
        tensor = self._tensor
        # It is held, so that no other memory comes to have its address.
        self._storage = tensor.untyped_storage()
        # Memory that cannot be resized has been lent, or borrowed, so others may write to it.
        is_own = self._storage.resizable() and not self._storage.is_shared()
        self._sample = None if is_own else _Sample(tensor)
        self.marked = _mark(tensor)
        self._signs = self._current_signs()

    def _current_signs(self) -> tuple[object, ...]:
        tensor = self._tensor
        return (
            tensor.const_data_ptr(),  # type: ignore[attr-defined]
            _is_marked(tensor) and _markings.get(self._storage),
            0 if tensor.is_inference() else tensor._version,
            self._sample and self._sample.read(),
        )

    def is_untouched(self) -> bool:
        return self._current_signs() == self._signs

    def has_its_values(self) -> bool:
        if same := _digest(self._tensor) == self._digest:
            self._start()
        return same


class _Sample:
    """All of a small tensor's values, and the same scattered few of a large one's."""

    def __init__(self, tensor: torch.Tensor) -> None:
        values = tensor.detach().view(_INTEGERS.get(tensor.itemsize, tensor.dtype))
        self._values = values if values.is_cuda else values.numpy()
        size, rng = tensor.numel(), np.random.default_rng(0)
        self._places = rng.integers(size, size=_SAMPLES) if size > _MOST_READ_WHOLE else None

    def read(self) -> bytes:
        values, places = self._values, self._places
        if isinstance(values, np.ndarray):
            return (values if places is None else values.flat[places]).tobytes()
        chosen = values if places is None else values.take(torch.from_numpy(places).cuda())
        return bytes(chosen.cpu().numpy().tobytes())


def _is_marked(tensor: torch.Tensor) -> bool:
    return bool(torch._C._is_cow_tensor(tensor))  # type: ignore[attr-defined]


def _mark(tensor: torch.Tensor) -> bool:
    storage = tensor.untyped_storage()
    if storage in _markings and _is_marked(tensor):
        return True
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:  # PyTorch did not allocate the memory.
        return False
    _markings[storage] = _markings.get(storage, 0) + 1
    return True


def _digest(tensor: torch.Tensor) -> bytes:
    """Of a copy, since lending the memory itself to NumPy would take its mark off."""
    copy = torch.empty(tensor.numel(), dtype=tensor.dtype)
    copy.view(tensor.shape).copy_(tensor.detach())
    return hashlib.sha256(copy.view(torch.uint8).numpy().data).digest()
