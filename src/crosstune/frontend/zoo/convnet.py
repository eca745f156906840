"""Layers of convolutional networks, with batch-norm statistics that fit the seeded weights.

With arbitrary statistics a deep network's activations vanish, explode or stop depending on the
input, and a wrong kernel would pass the check. So each feature map carries an estimate of every
channel's mean and variance for a standard normal image, and each batch norm is drawn near it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx
from numpy.typing import NDArray

from crosstune.frontend.zoo.builder import Floats, GraphBuilder

Activation = Literal["relu", "relu6", "silu", "hardswish", "sigmoid", "hardsigmoid"]
Moments = NDArray[np.float64]

_CLASSES = 1000
_FUNCTIONS: Mapping[Activation, Callable[[Moments], Moments]] = {
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "hardswish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "hardsigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
}
# A standard normal distribution on a grid, for the moments of a function of it.
_GRID = np.linspace(-5, 5, 41)
_DENSITY = np.exp(-(_GRID**2) / 2) / np.exp(-(_GRID**2) / 2).sum()


@dataclass(frozen=True)
class FeatureMap:
    """An NCHW value, with the estimated mean and variance of each channel."""

    name: str
    mean: Moments
    variance: Moments

    @property
    def channels(self) -> int:
        return len(self.mean)


class ConvNet(GraphBuilder):
    """An image classifier under construction. Its layers start from `image`."""

    def __init__(self, name: str, shape: Sequence[int]) -> None:
        super().__init__(name)
        self._batch = shape[0]
        self.image = FeatureMap(self.input("input", shape), np.zeros(shape[1]), np.ones(shape[1]))

    def conv(
        self,
        x: FeatureMap,
        channels: int,
        kernel: int = 1,
        stride: int = 1,
        groups: int = 1,
        bias: bool = False,
    ) -> FeatureMap:
        """A convolution padded by half its kernel."""
        depth = x.channels // groups
        weights = self.random((channels, depth, kernel, kernel), 1 / math.sqrt(depth * kernel**2))
        offset = self.random((channels,), 0.2) if bias else np.zeros(channels, np.float32)
        name = self.node(
            "Conv",
            x.name,
            *map(self.weight, (weights, offset) if bias else (weights,)),
            dilations=[1, 1],
            group=groups,
            kernel_shape=[kernel, kernel],
            pads=[kernel // 2] * 4,
            strides=[stride, stride],
        )

        def weighted_sum(taps: Floats, moment: Moments) -> Moments:
            grouped = taps.reshape(groups, channels // groups, depth, -1)
            sums: Moments = np.einsum("goik,gi->go", grouped, moment.reshape(groups, depth))
            return sums.ravel()

        # Padding and correlated neighbours add variance that grows with the input's mean.
        spread = x.variance + (0.25 * x.mean**2 if kernel > 1 else 0)
        return FeatureMap(
            name, weighted_sum(weights, x.mean) + offset, weighted_sum(weights**2, spread)
        )

    def batch_norm(self, x: FeatureMap, gain: float = 1.0) -> FeatureMap:
        shape = (x.channels,)
        scale = self.random(shape, 0.15 * gain, mean=0.9 * gain)
        bias = self.random(shape, 0.25 * gain, mean=0.2 * gain)
        mean = x.mean + np.sqrt(x.variance) * self.random(shape, 0.1)
        variance = x.variance * self.random(shape, 0.1, mean=1.0) + 1e-3
        arrays = (scale, bias, mean.astype(np.float32), variance.astype(np.float32))
        name = self.node(
            "BatchNormalization", x.name, *map(self.weight, arrays), epsilon=1e-5, momentum=0.9
        )
        slope = scale / np.sqrt(variance)
        return FeatureMap(name, slope * (x.mean - mean) + bias, slope**2 * x.variance)

    def activate(self, x: FeatureMap, activation: Activation) -> FeatureMap:
        match activation:
            case "relu":
                name = self.node("Relu", x.name)
            case "relu6":
                name = self.node("Clip", x.name, self.scalar(0.0), self.scalar(6.0))
            case "silu":
                name = self.node("Mul", x.name, self.node("Sigmoid", x.name))
            case "hardswish":
                name = self.node("HardSwish", x.name)
            case "sigmoid":
                name = self.node("Sigmoid", x.name)
            case "hardsigmoid":
                name = self.node("HardSigmoid", x.name, alpha=1 / 6)
        values = _FUNCTIONS[activation](x.mean[:, None] + np.sqrt(x.variance)[:, None] * _GRID)
        mean = values @ _DENSITY
        return FeatureMap(name, mean, (values - mean[:, None]) ** 2 @ _DENSITY)

    def conv_norm(
        self,
        x: FeatureMap,
        channels: int,
        kernel: int = 1,
        stride: int = 1,
        groups: int = 1,
        activation: Activation | None = None,
        gain: float = 1.0,
    ) -> FeatureMap:
        y = self.batch_norm(self.conv(x, channels, kernel, stride, groups), gain)
        return self.activate(y, activation) if activation else y

    def add(self, a: FeatureMap, b: FeatureMap) -> FeatureMap:
        name = self.node("Add", a.name, b.name)
        return FeatureMap(name, a.mean + b.mean, a.variance + b.variance)

    def max_pool(self, x: FeatureMap) -> FeatureMap:
        """A 3x3 window with stride 2, after a ReLU."""
        name = self.node(
            "MaxPool", x.name, ceil_mode=0, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2]
        )
        # The largest of nine rectified normal values, relative to one of them.
        return FeatureMap(name, x.mean + 1.7 * np.sqrt(x.variance), 0.8 * x.variance)

    def average(self, x: FeatureMap) -> FeatureMap:
        return FeatureMap(self.node("GlobalAveragePool", x.name), x.mean, np.zeros(x.channels))

    def classify(self, x: FeatureMap, hidden: int | None = None) -> onnx.ModelProto:
        """Ends the model with pooling, an optional hard-swish layer, and 1,000 logits."""
        features = self.node("Flatten", self.average(x).name, axis=1)
        if hidden:
            features = self.node("HardSwish", self.gemm(features, x.channels, hidden))
        logits = self.gemm(features, hidden or x.channels, _CLASSES)
        return self.finish({"output": (logits, (self._batch, _CLASSES))})
