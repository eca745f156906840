"""Direct convolution, plain or grouped, with tiles of adjacent pixels in one output row.

for band of output rows, share of panels (tasks):
    copy the band's input rows into scratch, with zeros left and right
    `blocking`'s nest, in which a tile's product is:
        for r among the taps that miss the padding: for s: for c: acc += x * w

Without padding at the sides, nothing is copied. An input whose channels are planes, such as a
network's image, stays so.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from crosstune.arithmetic import ceil_div
from crosstune.kernel.geometry import window_axes
from crosstune.kernel.types import Kernel
from crosstune.records.types import Device, Primitive
from crosstune.space.cpu.blocking import Blocking, Product, blocking_choices
from crosstune.space.cpu.taps import valid_taps
from crosstune.space.cpu.work import Work
from crosstune.space.sketch import Choices, Decisions, Phase, Program, Sketch

if TYPE_CHECKING:
    from crosstune.space.cpu.builder import Builder, Expr, Pointer


class DirectConv(Sketch):
    name = "direct"
    version = 1

    @staticmethod
    def choices(kernel: Kernel, device: Device) -> Choices | None:
        if kernel.op != "conv":
            return None
        rows, columns, depth, _ = kernel.inputs[1].shape
        lines = kernel.output.shape[0] * kernel.output.shape[1]
        groups = kernel.attr("groups")
        if groups > 1 and groups == kernel.inputs[0].shape[3] == kernel.output.shape[3]:
            return None  # A depthwise layer would fill one lane.
        return blocking_choices(kernel, device, groups, rows * columns, depth, lines)

    def __init__(self, kernel: Kernel, device: Device, decisions: Decisions) -> None:
        self.kernel = kernel
        self.y, self.x = y, x = window_axes(kernel)
        images, _, _, self.channels = kernel.inputs[0].shape
        groups, depth = kernel.attr("groups"), kernel.inputs[1].shape[2]
        self.nest = nest = Blocking(kernel, device, decisions, groups, y.taps * x.taps, depth)
        self.lines = images * y.outputs
        self.tiles = self.lines * nest.tiles_per_line
        self.task_lines = ceil_div(self.lines, nest.tasks.rows)

        # The strides of what the tiles read: the input itself, or its staged band.
        _, *self.strides = kernel.inputs[0].strides
        self.planar = self.strides[1] == 1 and self.strides[2] != 1
        self.staged_width = max(x.reach(x.outputs), x.pad + x.inputs)
        self.staged_floats = 0
        if x.padded:
            crossed = min(images, ceil_div(self.task_lines, y.outputs) + 1)
            spanned = y.reach(self.task_lines) + (crossed - 1) * y.inputs
            staged_rows = min(images * y.inputs, spanned)
            line = self.staged_width * self.channels
            self.strides = [line, *((1, self.staged_width) if self.planar else (self.channels, 1))]
            self.staged_floats = staged_rows * line
        # Where a row of taps is contiguous, it is one run of the inner loop.
        self.merged = self.strides[1] * x.dilation == nest.block * self.strides[2]
        self.run = nest.block * (x.taps if self.merged else 1)

    def plausible(self) -> bool:
        return self.nest.plausible() and self.nest.unroll <= self.run

    def primitives(self) -> list[Primitive]:
        return [
            Primitive("cache_read", (self.staged_floats,), ("band",)),
            Primitive("fuse", (self.run,), ("s", "c") if self.merged else ("c",)),
            *self.nest.primitives(self.tiles),
        ]

    def work(self) -> Work:
        nest = self.nest
        overlap = self.y.stride + (self.y.taps - 1) / self.task_lines
        row_bytes = 4 * nest.depth * self.x.stride * overlap
        work = nest.work(self.tiles, self.lines, row_bytes, nest.taps * nest.block // self.run)
        staged = nest.tasks.count * self.staged_floats
        return dataclasses.replace(
            work,
            vector_ops=work.vector_ops + 4 * staged / nest.columns.lanes,
            l2_traffic_bytes=work.l2_traffic_bytes + 8 * staged,
        )

    def program(self) -> Program:
        nest = self.nest
        scratch = self._partial_floats() + self.staged_floats
        return Program((Phase(nest.tasks.count, self._emit),), {1: nest.packing()}, scratch)

    def _partial_floats(self) -> int:
        return self.nest.partial_floats(self.task_lines * self.nest.tiles_per_line)

    def _emit(self, b: Builder) -> None:
        nest, y, x, width = self.nest, self.y, self.x, self.nest.columns.width
        row_task, panel_task = nest.tasks.locate(b)
        first, stop = b.share(row_task, nest.tasks.rows, self.lines)
        row_stride, pixel_stride, channel_stride = self.strides
        source, image_stride = b.inputs[0], self.kernel.inputs[0].strides[0]
        if x.padded:
            source, image_stride = self._stage(b, first, stop), y.inputs * row_stride

        def multiply(p: Product) -> None:
            image, line, column = p.corner
            index = (image, y.source(line), column * x.stride, p.channel)
            corner = source.at(index, (image_stride, *self.strides))
            runs = 1 if self.merged else x.taps
            with b.loop(*valid_taps(b, y, line)) as r, b.loop(0, runs) as s:
                a = corner.at((r * y.dilation, s * x.dilation), (row_stride, pixel_stride))
                weights = p.weights + (r * runs + s) * (self.run * width)
                stream = p.stream and p.stream.after(r * runs + s, self.run)
                strides = (x.stride * pixel_stride, channel_stride)
                p.tile.multiply(a, strides, weights, width, self.run, nest.unroll, stream)

        tiles = first * nest.tiles_per_line, stop * nest.tiles_per_line
        fewest = self.lines // nest.tasks.rows * nest.tiles_per_line
        nest.emit(b, panel_task, tiles, fewest, multiply)

    def _stage(self, b: Builder, first_line: Expr, stop_line: Expr) -> Pointer:
        """Copies the band's rows, and returns where row 0 of image 0 would be among them."""
        y, x, images = self.y, self.x, self.kernel.output.shape[0]

        def input_row(line: Expr, tap: int, beyond: int) -> Expr:
            image, within = b.unravel(line, (images, y.outputs))
            return image * y.inputs + b.min(b.max(y.source(within, tap) + beyond, 0), y.inputs)

        first, stop = input_row(first_line, 0, 0), input_row(stop_line - 1, y.taps - 1, 1)
        origin: Pointer = b.local + self._partial_floats() + (0 - first) * self.strides[0]
        image_stride, row_stride, pixel_stride, channel_stride = self.kernel.inputs[0].strides
        right = self.staged_width - x.pad - x.inputs
        with b.loop(first, stop) as row:
            index = b.unravel(row, (images, y.inputs))
            source = b.inputs[0].at(index, (image_stride, row_stride))
            to = origin + row * self.strides[0]
            if self.planar:
                with b.loop(0, self.channels) as c:
                    plane = to + c * self.staged_width
                    _copy(b, plane, None, x.pad)
                    _copy(b, plane + x.pad, source + c * channel_stride, x.inputs)
                    _copy(b, plane + (x.pad + x.inputs), None, right)
            else:
                _copy(b, to, None, x.pad * self.channels)
                with b.loop(0, x.inputs) as i:
                    pixel = to + (i + x.pad) * self.channels
                    _copy(b, pixel, source + i * pixel_stride, self.channels, channel_stride)
                _copy(b, to + (x.pad + x.inputs) * self.channels, None, right * self.channels)
        return origin


def _copy(b: Builder, to: Pointer, source: Pointer | None, count: int, stride: int = 1) -> None:
    """Copies `count` floats, or writes zeros if there is no source."""

    def move(at: Expr, lanes: int) -> None:
        value = b.load(source + at * stride, lanes, stride) if source else b.constant(0.0)
        b.store(to + at, value, lanes)

    whole, rest = divmod(count, b.lanes)
    if whole:
        with b.loop(0, whole) as v:
            move(v * b.lanes, b.lanes)
    if rest:
        move(whole * b.lanes, rest)
