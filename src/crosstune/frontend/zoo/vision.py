"""ResNet, ResNeXt and MobileNet-V2, layer for layer as torchvision defines them."""

from collections.abc import Sequence

import onnx

from crosstune.frontend.zoo.convnet import ConvNet, FeatureMap

# A branch weaker than its shortcut keeps a long chain of residual sums near unit scale.
BRANCH_GAIN = 0.5

# Expansion, channels, blocks, first stride.
_MOBILENET_V2_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def resnet(
    shape: Sequence[int], depths: Sequence[int], inner: int | None, groups: int
) -> onnx.ModelProto:
    """Basic blocks, or bottlenecks whose 3x3 layers are `inner` wide in the first stage."""
    net = ConvNet("resnet", shape)
    x = net.max_pool(net.conv_norm(net.image, 64, 7, 2, activation="relu"))
    for stage, depth in enumerate(depths):
        for block in range(depth):
            stride = 2 if stage > 0 and block == 0 else 1
            if inner is None:
                x = basic_block(net, x, 64 << stage, stride)
            else:
                x = bottleneck(net, x, inner << stage, 256 << stage, stride, groups)
    return net.classify(x)


def basic_block(net: ConvNet, x: FeatureMap, channels: int, stride: int) -> FeatureMap:
    y = net.conv_norm(x, channels, 3, stride, activation="relu")
    return _join(net, x, net.conv_norm(y, channels, 3, gain=BRANCH_GAIN), stride)


def bottleneck(
    net: ConvNet, x: FeatureMap, inner: int, channels: int, stride: int, groups: int
) -> FeatureMap:
    y = net.conv_norm(x, inner, activation="relu")
    y = net.conv_norm(y, inner, 3, stride, groups, "relu")
    return _join(net, x, net.conv_norm(y, channels, gain=BRANCH_GAIN), stride)


def _join(net: ConvNet, shortcut: FeatureMap, branch: FeatureMap, stride: int) -> FeatureMap:
    if stride != 1 or shortcut.channels != branch.channels:
        shortcut = net.conv_norm(shortcut, branch.channels, stride=stride)
    return net.activate(net.add(branch, shortcut), "relu")


def mobilenet_v2(shape: Sequence[int]) -> onnx.ModelProto:
    net = ConvNet("mobilenet_v2", shape)
    x = net.conv_norm(net.image, 32, 3, 2, activation="relu6")
    for expansion, channels, depth, first_stride in _MOBILENET_V2_STAGES:
        for block in range(depth):
            stride = first_stride if block == 0 else 1
            inner = x.channels * expansion
            y = x if expansion == 1 else net.conv_norm(x, inner, activation="relu6")
            y = net.conv_norm(y, inner, 3, stride, inner, "relu6")
            x = project(net, x, y, channels, stride)
    return net.classify(net.conv_norm(x, 1280, activation="relu6"))


def project(net: ConvNet, x: FeatureMap, y: FeatureMap, channels: int, stride: int) -> FeatureMap:
    """Ends an inverted residual block that made `y` from `x`, with a shortcut if one fits."""
    if stride != 1 or x.channels != channels:
        return net.conv_norm(y, channels)
    return net.add(x, net.conv_norm(y, channels, gain=BRANCH_GAIN))
