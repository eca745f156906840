"""Microsoft's operators for language models, which ONNX Runtime GenAI's files are made of."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from crosstune.arrays import Array
from crosstune.frontend.operators.attention import attend, band, joined_heads, split_heads
from crosstune.frontend.operators.call import Call, Converter
from crosstune.frontend.operators.tensor import Tensor, concat, constant, stack
from crosstune.frontend.refusal import Refusal
from crosstune.graph.decoder import layers
from crosstune.graph.decoder.evaluation import Evaluation
from crosstune.graph.decoder.matrices import Matrix
from crosstune.graph.decoder.step import Step
from crosstune.graph.nodes import Node
from crosstune.kernel.blocks import Blocks

_ROUNDS_INPUTS = 4  # The accuracy level that allows int8 activations.

# Each operator's attributes that its converter reads, or that matter only beside a refused input.
_KNOWN = {
    "GatherBlockQuantized": "bits block_size gather_axis quantize_axis",
    "GroupQueryAttention": "do_rotary kv_num_heads local_window_size num_heads rotary_interleaved "
    "scale softcap k_norm_epsilon q_norm_epsilon qk_norm_epsilon kv_cache_bit_width qk_output",
    "MatMulNBits": "K N accuracy_level bits block_size",
    "RotaryEmbedding": "interleaved num_heads rotary_embedding_dim",
}
# Any other attribute has to have one of these values, which ask for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "causal": (1,),
    "is_packed_batching": (0,),
    "k_quant_type": ("NONE",),
    "scale": (1,),
    "sliding_window_cache": (0,),
    "smooth_softmax": (-1, 0),
    "v_quant_type": ("NONE",),
    "weight_prepacked": (0,),
}


def _with_known_attributes(convert: Converter, c: Call) -> Tensor | Sequence[Tensor]:
    """ONNX Runtime keeps adding attributes to these operators, and none may be passed over."""
    for name in (x.name for x in c.node.attribute):
        if name not in _KNOWN[c.node.op_type].split() and c.attr(name) not in _NEUTRAL.get(
            name, ()
        ):
            raise Refusal(f"its attribute {name} is {c.attr(name)!r}")
    return convert(c)


class Past(Tensor):
    """Keys or values from earlier steps, of which there are none at first."""

    def __init__(self, number: int, shape: tuple[int, ...]) -> None:
        self.node, self.formulas = Node("input", (), shape, "float32", {"number": number}), None
        self.shape, self.dtype, self.rank, self.size = shape, "float32", len(shape), self.node.size


def _numbers(packed: Array, bits: int, rows: int) -> Array:
    """The earlier of two in a byte is in its low half."""
    packed = packed.reshape(rows, -1)
    return packed if bits == 8 else np.stack([packed & 15, packed >> 4], 2).reshape(rows, -1)


def _matrix(c: Call, parts: tuple[int, int, int], shape: tuple[int, int], rounds: bool) -> Matrix:
    """`parts` number the inputs that hold the weights, the scales and the zero points."""
    (columns, depth), bits, block = shape, c.attr("bits", 4), c.attr("block_size", 128)
    if bits not in (4, 8) or c[parts[0]].dtype != "uint8":
        raise Refusal("its weights are not 4 or 8 bits each, in bytes")
    scales, zeros = c[parts[1]].value.reshape(columns, -1), None
    if given := c.optional(parts[2]):
        zeros = _numbers(given.value, 8 if given.is_float else bits, columns)
        zeros = zeros[:, : scales.shape[1]].astype(np.float32)
    numbers, filled = _numbers(c[parts[0]].value, bits, columns), block * scales.shape[1]
    blocks = Blocks(np.pad(numbers, ((0, 0), (0, filled - numbers.shape[1]))), scales, zeros)
    if depth % block:
        return Matrix(Blocks(blocks.values(f"int{bits}")[:, :depth]))
    return Matrix(blocks, f"int{bits}", rounds)


class Operators:
    def __init__(self, step: Step, positions: Tensor, rounds_inputs: bool) -> None:
        """`rounds_inputs` lets any quantised layer have int8 activations."""
        self._step, self._positions, self._rounds_inputs = step, positions, rounds_inputs
        self._angles = functools.cache(self._looked_up)  # The layers share these two.
        self._band = functools.cache(self._hiding)
        converters: dict[str, Converter] = {
            "GatherBlockQuantized": self._gather,
            "GroupQueryAttention": self._attention,
            "MatMulNBits": self._product,
            "RotaryEmbedding": self._rotary,
        }
        self.converters: dict[str, Converter] = {
            f"com.microsoft.{name}": functools.partial(_with_known_attributes, convert)
            for name, convert in converters.items()
        }

    def _product(self, c: Call) -> Tensor:
        if c.optional(4):
            raise Refusal("its weights are in groups by an index")
        rounds = self._rounds_inputs or c.attr("accuracy_level") == _ROUNDS_INPUTS
        matrix = _matrix(c, (1, 2, 3), (c.attr("N"), c.attr("K")), rounds)
        if c[0].shape[-1] != c.attr("K"):
            raise Refusal("its input does not fit its weights")
        y = Tensor(layers.dense(c[0].node, matrix))
        return y + c[5] if c.optional(5) else y

    def _gather(self, c: Call) -> Tensor:
        axes = c.attr("gather_axis", 0), c.attr("quantize_axis", 1) % 2
        if c[0].rank != 2 or axes != (0, 1) or not layers.is_tokens(c[1].node):
            raise Refusal("it is not the embedding of the tokens")
        shape = c[0].shape[0], c[0].shape[1] * 8 // c.attr("bits", 4)
        return Tensor(layers.embedding(c[1].node, _matrix(c, (0, 2, 3), shape, True)))

    def _looked_up(self, table: Node, positions: Node, interleaved: bool) -> Tensor:
        """Two elements share each angle. No more rows are kept than the context has places."""
        values = table.attrs["value"][: self._step.context]
        doubled = values.repeat(2, 1) if interleaved else np.tile(values, 2)
        return constant(doubled).take(Tensor(positions), 0)

    def _turned(self, x: Tensor, cos: Tensor, sin: Tensor, at: Tensor, interleaved: bool) -> Tensor:
        """`x` is split into heads, of which only a part may be turned."""
        if at.size != self._step.tokens:
            raise Refusal("it does not have a position for each token")
        cos, sin = (self._angles(own.node, at.node, interleaved) for own in (cos, sin))
        width, depth = cos.shape[-1], x.shape[-1]
        part = x.slice(-1, range(width))
        if interleaved:
            real, imaginary = part.reshape(*x.shape[:-1], -1, 2).unstack(-1)
            swapped = stack([-imaginary, real], -1).reshape(*part.shape)
        else:
            real, imaginary = part.split(2, -1)
            swapped = concat([-imaginary, real], -1)
        turned = part * cos + swapped * sin
        return concat([turned, x.slice(-1, range(width, depth))], -1) if width < depth else turned

    def _rotary(self, c: Call) -> Tensor:
        x, is_flat = c[0], c[0].rank == 3
        if c.attr("rotary_embedding_dim", 0) not in (0, 2 * c[2].shape[1]):
            raise Refusal("its rotary_embedding_dim is not that of its tables")
        if is_flat:
            x = split_heads(x, c.attr("num_heads") or x.shape[2] // (2 * c[2].shape[1]))
        y = self._turned(x, c[2], c[3], c[1], bool(c.attr("interleaved")))
        return joined_heads(y) if is_flat else y

    def _hiding(self, window: int) -> Tensor:
        tokens, past = self._step.tokens, self._step.past
        return band(
            constant(past, "int64"), tokens, past + tokens, max(window - 1, -1), 0, -math.inf
        )

    def _attention(self, c: Call) -> list[Tensor]:
        if any(map(c.optional, range(10, len(c.inputs)))):
            raise Refusal("it has a bias, a sink, a norm or a quantised cache")
        for tokens, past in ((1, 0), (2, 5)):
            if Evaluation(tokens, past)[c[5].node].ravel().tolist() != [past + tokens - 1]:
                raise Refusal("its lengths are not those of its mask")
        heads, shared = c.attr("num_heads"), c.attr("kv_num_heads")
        if c.optional(1):
            q, k, v = split_heads(c[0], heads), split_heads(c[1], shared), split_heads(c[2], shared)
        else:
            whole, ends = split_heads(c[0], heads + 2 * shared), (0, heads, heads + shared)
            q, k, v = (whole.slice(1, range(n, n + (shared if n else heads))) for n in ends)
        if c.attr("do_rotary"):
            angles = c[7], c[8], c.optional(9) or self._positions
            q, k = (self._turned(x, *angles, bool(c.attr("rotary_interleaved"))) for x in (q, k))
        if not all(isinstance(c[n], Past) for n in (3, 4)):
            raise Refusal("its past is not the model's")
        shape = 1, shared, self._step.past, k.shape[3]  # The file may leave the depth open.
        k, v = (concat([Past(c[n].node.attrs["number"], shape), x], 2) for n, x in ((3, k), (4, v)))
        scale, bias = (
            c.attr("scale") or q.shape[3] ** -0.5,
            self._band(c.attr("local_window_size", -1)),
        )
        y, _ = attend(q, k, v, scale, bias, c.attr("softcap", 0), guarded=False)
        return [joined_heads(y), k, v]
