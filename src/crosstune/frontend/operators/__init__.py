"""The converters, by ONNX operator. One outside the standard's domain has that before its name."""

from crosstune.frontend.operators import (
    activations,
    arithmetic,
    attention,
    convolutions,
    definitions,
    grid_sample,
    movement,
    norms,
    pooling,
    products,
    quantization,
    recurrent,
    reductions,
    regions,
    resize,
    scatter,
)
from crosstune.frontend.operators.call import Converter

_BY_DEFINITION = """
    AffineGrid CausalConvWithState Celu CenterCropPad GeGLU GroupedMatMul NegativeLogLikelihoodLoss
    Pack RotaryEmbedding SoftmaxCrossEntropyLoss SwiGLU Swish Unpack ai.onnx.preview.FlexAttention
"""
_TABLES = "BlackmanWindow Constant HammingWindow HannWindow MelWeightMatrix"

CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(_BY_DEFINITION.split(), definitions.expanded),
    **dict.fromkeys(_TABLES.split(), definitions.of_constants),
    **activations.CONVERTERS,
    **arithmetic.CONVERTERS,
    **attention.CONVERTERS,
    **convolutions.CONVERTERS,
    **grid_sample.CONVERTERS,
    **movement.CONVERTERS,
    **norms.CONVERTERS,
    **pooling.CONVERTERS,
    **products.CONVERTERS,
    **quantization.CONVERTERS,
    **recurrent.CONVERTERS,
    **reductions.CONVERTERS,
    **regions.CONVERTERS,
    **resize.CONVERTERS,
    **scatter.CONVERTERS,
}
