"""A U-Net and a YOLO-style detector, as such networks are usually written in PyTorch."""

import itertools

import torch
from torch import nn
from torch.nn import functional


def _unit(inputs: int, outputs: int, size: int = 1, stride: int = 1, act=nn.SiLU) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), act())


def _pair(inputs: int, outputs: int, act=nn.ReLU) -> nn.Module:
    return nn.Sequential(_unit(inputs, outputs, 3, act=act), _unit(outputs, outputs, 3, act=act))


class UNet(nn.Module):
    """It goes up by transposed convolutions, and in its last step bilinearly."""

    def __init__(self, widths=(32, 64, 128, 256)) -> None:
        super().__init__()
        self.down = nn.ModuleList(_pair(a, b) for a, b in itertools.pairwise((3, *widths)))
        steps = list(itertools.pairwise(widths[::-1]))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(a, b, 2, 2) for a, b in steps[:-1])
        self.grow.append(
            nn.Sequential(_unit(*steps[-1]), nn.Upsample(scale_factor=2, mode="bilinear"))
        )
        self.up = nn.ModuleList(_pair(2 * b, b) for _, b in steps)
        self.classes = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x):
        skips = []
        for level in self.down[:-1]:
            skips.append(level(x))
            x = functional.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for grow, level in zip(self.grow, self.up, strict=True):
            x = level(torch.cat([skips.pop(), grow(x)], 1))
        return self.classes(x)


class _SplitStage(nn.Module):
    def __init__(self, inputs: int, outputs: int, depth: int = 1) -> None:
        super().__init__()
        half = outputs // 2
        self.first, self.last = _unit(inputs, outputs), _unit((2 + depth) * half, outputs)
        self.blocks = nn.ModuleList(_pair(half, half, nn.SiLU) for _ in range(depth))

    def forward(self, x):
        parts = list(self.first(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Detector(nn.Module):
    """Split stages, a pooling pyramid, a two-way neck, and boxes decoded from 16 bins a side."""

    def __init__(self, classes: int = 80) -> None:
        super().__init__()
        self.stem, widths = _unit(3, 16, 3, 2), (16, 32, 64, 128, 256)
        self.stages = nn.ModuleList(
            nn.Sequential(_unit(a, b, 3, 2), _SplitStage(b, b, depth))
            for (a, b), depth in zip(itertools.pairwise(widths), (1, 2, 2, 1), strict=True)
        )
        self.narrow, self.widen = _unit(256, 128), _unit(512, 256)
        sizes = (384, 128), (192, 64), (192, 128), (384, 256)
        self.neck = nn.ModuleList(_SplitStage(*pair) for pair in sizes)
        self.shrink = nn.ModuleList(_unit(width, width, 3, 2) for width in (64, 128))
        self.boxes, self.scores = (
            nn.ModuleList(
                nn.Sequential(_pair(x, n, nn.SiLU), nn.Conv2d(n, n, 1)) for x in widths[2:]
            )
            for n in (64, classes)
        )

    def forward(self, image):
        maps = [self.stem(image)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        pyramid = [self.narrow(maps[4])]
        for _ in range(3):
            pyramid.append(functional.max_pool2d(pyramid[-1], 5, 1, 2))
        coarse = self.widen(torch.cat(pyramid, 1))
        middle = self.neck[0](
            torch.cat([functional.interpolate(coarse, scale_factor=2), maps[3]], 1)
        )
        fine = self.neck[1](torch.cat([functional.interpolate(middle, scale_factor=2), maps[2]], 1))
        middle = self.neck[2](torch.cat([self.shrink[0](fine), middle], 1))
        coarse = self.neck[3](torch.cat([self.shrink[1](middle), coarse], 1))
        found = [self._decoded(n, x) for n, x in enumerate((fine, middle, coarse))]
        return tuple(torch.cat(parts, 2) for parts in zip(*found, strict=True))

    def _decoded(self, level: int, x):
        rows, columns = torch.meshgrid(
            *(torch.arange(n, dtype=x.dtype) + 0.5 for n in x.shape[2:]), indexing="ij"
        )
        centres = torch.stack([columns.flatten(), rows.flatten()])
        bins = self.boxes[level](x).view(x.shape[0], 4, 16, -1).softmax(2)
        before, after = (bins * torch.arange(16.0)[:, None]).sum(2).chunk(2, 1)
        boxes = torch.cat([centres - before, centres + after], 1) * (8 << level)
        return boxes, self.scores[level](x).flatten(2).sigmoid()
