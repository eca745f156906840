"""Where a sliding window lies on its input."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from crosstune.records.types import Kernel

if TYPE_CHECKING:
    from crosstune.space.cpu.builder import Builder, Expr


class Axis(NamedTuple):
    """The vertical or the horizontal axis of a convolution or a pooling."""

    inputs: int
    outputs: int
    taps: int
    stride: int
    dilation: int
    pad: int

    def source(self, output: Expr, tap: Expr = 0) -> Expr:
        """The input position that an output's tap reads, which may lie in the padding."""
        return output * self.stride + tap * self.dilation - self.pad

    def reach(self, outputs: int) -> int:
        """The input positions spanned by this many adjacent outputs."""
        return (outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    @property
    def padded(self) -> bool:
        return self.pad > 0 or self.reach(self.outputs) > self.inputs

    def valid_taps(self, b: Builder, output: Expr) -> tuple[Expr, Expr]:
        """The range of an output's taps that miss the padding."""
        if not self.padded:
            return 0, self.taps
        first, round_up = self.source(output), self.dilation - 1
        start = b.divmod(b.max(0 - first, 0) + round_up, self.dilation)[0]
        stop = b.divmod(b.max(self.inputs - first, 0) + round_up, self.dilation)[0]
        return start, b.min(stop, self.taps)


def window_axes(kernel: Kernel) -> tuple[Axis, Axis]:
    attrs = dict(kernel.attrs)
    sizes = kernel.inputs[0].shape[1:3], kernel.output.shape[1:3]
    settings = (attrs[name] for name in ("window", "strides", "dilations", "pads"))
    vertical, horizontal = map(Axis._make, zip(*sizes, *settings, strict=True))
    return vertical, horizontal
