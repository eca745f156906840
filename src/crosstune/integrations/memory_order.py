"""How a tensor's elements lie in memory. A tuned model reads and writes only contiguous arrays."""

from __future__ import annotations

import torch

Order = tuple[int, ...]  # A tensor's axes, from the outermost in memory to the innermost.


def order_of(x: torch.Tensor) -> Order:
    """`x.permute(order)` is contiguous, unless `x` has gaps or repeats elements."""
    axes, strides, shape = range(x.dim()), x.stride(), x.shape
    if 0 in strides:
        return tuple(axes)
    return tuple(sorted(axes, key=lambda axis: (-strides[axis], -shape[axis])))


def in_memory_order(x: torch.Tensor, order: Order) -> torch.Tensor:
    return x if order == tuple(range(len(order))) else x.permute(order)


def from_memory_order(x: torch.Tensor, order: Order) -> torch.Tensor:
    """Undoes `in_memory_order`."""
    return in_memory_order(x, tuple(map(order.index, range(len(order)))))


def is_dense(x: torch.Tensor) -> bool:
    """Whether it has no gaps and repeats no element."""
    return x.permute(order_of(x)).is_contiguous()


def span_of(x: torch.Tensor) -> int:
    """Returns the elements of memory from its first to its last, with any gaps."""
    return 1 + sum((extent - 1) * step for extent, step in zip(x.shape, x.stride(), strict=True))


def may_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether the stretches of memory that they lie in meet."""
    first, second = _addresses(a), _addresses(b)
    return first.start < second.stop and second.start < first.stop


def _addresses(x: torch.Tensor) -> range:
    start = x.const_data_ptr()  # type: ignore[attr-defined]
    return range(start, start + span_of(x) * x.itemsize)
