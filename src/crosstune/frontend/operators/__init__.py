"""The operators that TVM's importer lacks, gets wrong, or turns into loops that cannot be tuned."""

from crosstune.frontend.operators import (
    arithmetic,
    definitions,
    grid_sample,
    movement,
    products,
    recurrent,
    reductions,
    resize,
    scatter,
    windows,
)
from crosstune.frontend.operators.call import Converter

_BY_DEFINITION = """
    Attention CausalConvWithState Celu CenterCropPad FlexAttention GeGLU
    GroupNormalization GroupedMatMul MeanVarianceNormalization
    NegativeLogLikelihoodLoss Pack RotaryEmbedding SoftmaxCrossEntropyLoss SwiGLU Swish Unpack
"""
_TABLES = "BlackmanWindow HammingWindow HannWindow MelWeightMatrix Range"

CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(_BY_DEFINITION.split(), definitions.expanded),
    **dict.fromkeys(_TABLES.split(), definitions.of_constants),
    **arithmetic.CONVERTERS,
    **movement.CONVERTERS,
    **products.CONVERTERS,
    **recurrent.CONVERTERS,
    **reductions.CONVERTERS,
    **resize.CONVERTERS,
    **grid_sample.CONVERTERS,
    **scatter.CONVERTERS,
    **windows.CONVERTERS,
}
