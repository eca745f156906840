"""Tells whether PyTorch's weights still hold the values that were built into a tuned model.

A tensor's version counter misses fused optimisers, batch norm's statistics, `.data` and whatever
was made under `inference_mode`. So its memory is marked as copy-on-write, with no copy kept.
PyTorch takes that mark off before it writes by any route, and a call only has to look at the marks.
Some reads take it off too, such as `torch.save`, so a digest then decides.

Memory that others can write to without PyTorch, such as a NumPy array's or a mapped file's, is
compared whole with a copy at every call.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch

from crosstune.frontend.pytorch.tensors import as_array
from crosstune.integrations.memory_order import order_of

# Graphs share weights, and one that marks a weight again must not hide a write from the others.
_markings: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()


class WeightWatch:
    """It holds no reference to the weights, so each call is given them again."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._watched = list(map(_Watched, weights))

    @property
    def compared_bytes(self) -> int:
        """How much of the weights each call has to read."""
        return sum(x.copy.nbytes for x in self._watched if x.copy is not None)

    def has_changed(self, weights: Sequence[torch.Tensor]) -> bool:
        pairs = zip(self._watched, weights, strict=True)
        return not all(watched.is_same(weight) for watched, weight in pairs)


class _Watched:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._digest = _digest(tensor)
        self._start(tensor)

    def _start(self, tensor: torch.Tensor) -> None:
        self._is_exposed = _is_exposed(tensor)
        self.copy = None if not self._is_exposed and _mark(tensor) else _Copy(tensor)
        self._signs = _signs(tensor)

    def is_same(self, tensor: torch.Tensor) -> bool:
        if self.copy is not None:
            same = self.copy.equals(tensor)
            if same and self._is_exposed and not _is_exposed(tensor):
                self._start(tensor)
            return same
        if _signs(tensor) == self._signs:
            return True
        if same := _digest(tensor) == self._digest:
            self._start(tensor)
        return same


class _Copy:
    def __init__(self, tensor: torch.Tensor) -> None:
        data = _bytes(tensor)
        self.nbytes = len(data)
        # Python compares a bytearray with any buffer by `memcmp`, with no array in between.
        self._data = data.clone() if data.is_cuda else bytearray(as_array(data).data)

    def equals(self, tensor: torch.Tensor) -> bool:
        if isinstance(self._data, bytearray):
            return self._data == as_array(_bytes(tensor)).data
        return torch.equal(self._data, _bytes(tensor))


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a view of its bytes, or a copy if it has gaps."""
    dense = tensor.detach().permute(order_of(tensor)).contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _is_exposed(tensor: torch.Tensor) -> bool:
    """Whether something may write to its memory without PyTorch's knowledge."""
    storage = tensor.untyped_storage()
    # Memory that cannot be resized is borrowed, or has been lent by `Tensor.numpy`.
    if not storage.resizable() or (storage.is_shared() and not tensor.is_cuda):
        return True
    # An array from DLPack leaves no such trace, but holds the tensor or a view of it. The storage's
    # two usual users are the tensor and the Python object here.
    users = torch._C._storage_Use_Count(storage._cdata)
    return bool(users > 2 or tensor._use_count() > 1)  # type: ignore[attr-defined]


def _signs(tensor: torch.Tensor) -> tuple[object, ...]:
    """Returns values of which one changes with any write that PyTorch makes."""
    return (
        tensor.const_data_ptr(),  # type: ignore[attr-defined]
        _is_marked(tensor) and _markings.get(tensor.untyped_storage()),
        0 if tensor.is_inference() else tensor._version,
    )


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
    copy = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    copy.view(tensor.shape).copy_(tensor.detach())
    return hashlib.sha256(copy.view(torch.uint8).numpy().data).digest()
