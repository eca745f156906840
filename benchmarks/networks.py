"""Networks outside the zoo, which show whether the speed comes from general sketches.

They have what the zoo lacks: channel counts that no vector width divides, inputs that are not
square, 5x5 depthwise layers, SiLU, hard-swish, a pre-norm encoder and 197 tokens.
"""

from collections.abc import Callable

import onnx

from crosstune.frontend.zoo.builder import GraphBuilder
from crosstune.frontend.zoo.convnet import Activation, ConvNet, FeatureMap
from crosstune.frontend.zoo.vision import basic_block, project

# Expansion, kernel, first stride, channels, blocks.
_EFFICIENTNET_STAGES = (
    (1, 3, 1, 16, 1),
    (6, 3, 2, 24, 2),
    (6, 5, 2, 40, 2),
    (6, 3, 2, 80, 3),
    (6, 5, 1, 112, 3),
    (6, 5, 2, 192, 4),
    (6, 3, 1, 320, 1),
)
# Kernel, inner channels, channels, squeezed channels (0 for none), activation, stride.
_MOBILENET_V3_BLOCKS: tuple[tuple[int, int, int, int, Activation, int], ...] = (
    (3, 16, 16, 0, "relu", 1),
    (3, 64, 24, 0, "relu", 2),
    (3, 72, 24, 0, "relu", 1),
    (5, 72, 40, 24, "relu", 2),
    (5, 120, 40, 32, "relu", 1),
    (5, 120, 40, 32, "relu", 1),
    (3, 240, 80, 0, "hardswish", 2),
    (3, 200, 80, 0, "hardswish", 1),
    (3, 184, 80, 0, "hardswish", 1),
    (3, 184, 80, 0, "hardswish", 1),
    (3, 480, 112, 120, "hardswish", 1),
    (3, 672, 112, 168, "hardswish", 1),
    (5, 672, 160, 168, "hardswish", 2),
    (5, 960, 160, 240, "hardswish", 1),
    (5, 960, 160, 240, "hardswish", 1),
)
_VIT_LAYERS, _VIT_WIDTH, _VIT_HEADS, _VIT_PATCH, _VIT_TOKENS = 6, 384, 6, 16, 197
_VIT_EPSILON = 1e-6


def squeeze_excite(
    net: ConvNet, x: FeatureMap, squeezed: int, activation: Activation, gate: Activation
) -> FeatureMap:
    hidden = net.activate(net.conv(net.average(x), squeezed, bias=True), activation)
    scale = net.activate(net.conv(hidden, x.channels, bias=True), gate)
    name = net.node("Mul", scale.name, x.name)
    return FeatureMap(name, scale.mean * x.mean, scale.mean**2 * x.variance)


def efficientnet() -> onnx.ModelProto:
    """EfficientNet-B0 on a 192x256 image."""
    net = ConvNet("efficientnet", (1, 3, 192, 256))
    x = net.conv_norm(net.image, 32, 3, 2, activation="silu")
    for expansion, kernel, first_stride, channels, depth in _EFFICIENTNET_STAGES:
        for block in range(depth):
            stride = first_stride if block == 0 else 1
            inner = x.channels * expansion
            y = x if expansion == 1 else net.conv_norm(x, inner, activation="silu")
            y = net.conv_norm(y, inner, kernel, stride, inner, "silu")
            y = squeeze_excite(net, y, x.channels // 4, "silu", "sigmoid")
            x = project(net, x, y, channels, stride)
    return net.classify(net.conv_norm(x, 1280, activation="silu"))


def mobilenet_v3() -> onnx.ModelProto:
    """MobileNet-V3-Large."""
    net = ConvNet("mobilenet_v3", (1, 3, 224, 224))
    x = net.conv_norm(net.image, 16, 3, 2, activation="hardswish")
    for kernel, inner, channels, squeezed, activation, stride in _MOBILENET_V3_BLOCKS:
        y = x if inner == x.channels else net.conv_norm(x, inner, activation=activation)
        y = net.conv_norm(y, inner, kernel, stride, inner, activation)
        if squeezed:
            y = squeeze_excite(net, y, squeezed, "relu", "hardsigmoid")
        x = project(net, x, y, channels, stride)
    return net.classify(net.conv_norm(x, 960, activation="hardswish"), hidden=1280)


def odd_resnet() -> onnx.ModelProto:
    """Basic residual blocks on feature maps from 92x148 down to 12x19."""
    net = ConvNet("odd_resnet", (1, 3, 184, 296))
    x = net.conv_norm(net.image, 24, 3, 2, activation="relu")
    for channels, stride in ((24, 1), (40, 2), (72, 2), (200, 2)):
        x = basic_block(net, basic_block(net, x, channels, stride), channels, 1)
    return net.classify(x)


def vit() -> onnx.ModelProto:
    """The first six layers of ViT-Small/16, as timm exports it."""
    net = GraphBuilder("vit")
    width, patch = _VIT_WIDTH, [_VIT_PATCH] * 2
    patches = net.node(
        "Conv",
        net.input("input", (1, 3, 224, 224)),
        net.weight(net.random((width, 3, *patch), 1 / (3**0.5 * _VIT_PATCH))),
        net.weight(net.random((width,), 0.1)),
        kernel_shape=patch,
        strides=patch,
    )
    x = net.node("Transpose", net.reshape(patches, (1, width, -1)), perm=[0, 2, 1])
    x = net.node("Concat", net.weight(net.random((1, 1, width), 0.5)), x, axis=1)
    x = net.node("Add", x, net.weight(net.random((1, _VIT_TOKENS, width), 0.3)))
    for _ in range(_VIT_LAYERS):
        x = net.node("Add", x, _fused_attention(net, net.layer_norm(x, width, _VIT_EPSILON)))
        hidden = net.gelu(net.linear(net.layer_norm(x, width, _VIT_EPSILON), width, 4 * width))
        x = net.node("Add", x, net.linear(hidden, 4 * width, width, gain=0.5))
    first = net.node("Gather", net.layer_norm(x, width, _VIT_EPSILON), net.integers(0), axis=1)
    return net.finish({"output": (net.gemm(first, width, 1000), (1, 1000))})


def _fused_attention(net: GraphBuilder, x: str) -> str:
    width, size = _VIT_WIDTH, _VIT_WIDTH // _VIT_HEADS
    fused = net.linear(x, width, 3 * width, gain=1.3)
    fused = net.reshape(fused, (1, _VIT_TOKENS, 3, _VIT_HEADS, size))
    fused = net.node("Transpose", fused, perm=[2, 0, 3, 1, 4])
    query, key, value = (
        net.node("Squeeze", part, net.integers([0]))
        for part in net.node_with_outputs("Split", 3, fused, net.integers([1, 1, 1]), axis=0)
    )
    query = net.node("Mul", query, net.scalar(size**-0.5))
    scores = net.node("MatMul", query, net.node("Transpose", key, perm=[0, 1, 3, 2]))
    context = net.node("MatMul", net.node("Softmax", scores, axis=-1), value)
    context = net.node("Transpose", context, perm=[0, 2, 1, 3])
    return net.linear(net.reshape(context, (1, _VIT_TOKENS, width)), width, width, gain=0.7)


NETWORKS: dict[str, Callable[[], onnx.ModelProto]] = {
    "efficientnet": efficientnet,
    "mobilenetv3": mobilenet_v3,
    "vit": vit,
    "odd-resnet": odd_resnet,
}
