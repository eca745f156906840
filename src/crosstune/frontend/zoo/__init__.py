"""The papers' networks, built locally with seeded weights.

Listing the zoo imports nothing heavy: ONNX and NumPy load when a network is built.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from crosstune.errors import ModelError, UsageError
from crosstune.frontend.shapes import Dims, bind_shapes
from crosstune.kernel.types import Shape

if TYPE_CHECKING:
    import onnx

__all__ = ["VERSION", "ZOO", "ZooEntry", "build", "input_shapes"]

# Part of each cached file's name. Raise it when any graph or weight changes.
VERSION = 1

_IMAGE: Mapping[str, Dims] = {"input": ("batch", 3, "height", "width")}
_TEXT: Mapping[str, Dims] = dict.fromkeys(
    ("input_ids", "attention_mask", "token_type_ids"), ("batch", "sequence")
)
_DEFAULTS = {"batch": 1, "height": 224, "width": 224, "sequence": 128}
_POSITIONS = 512


@dataclass(frozen=True)
class ZooEntry:
    """A network. `dims` names the dimensions that a caller may choose."""

    description: str
    dims: Mapping[str, Dims]
    builder: Callable[[Shape], onnx.ModelProto]

    @property
    def shapes(self) -> dict[str, Shape]:
        """The default shape of each input."""
        return bind_shapes("zoo", self.dims, {}, _DEFAULTS)


def _resnet(
    depths: tuple[int, ...], inner: int | None = None, groups: int = 1
) -> Callable[[Shape], onnx.ModelProto]:
    def builder(shape: Shape) -> onnx.ModelProto:
        from crosstune.frontend.zoo.vision import resnet

        return resnet(shape, depths, inner, groups)

    return builder


def _mobilenet_v2(shape: Shape) -> onnx.ModelProto:
    from crosstune.frontend.zoo.vision import mobilenet_v2

    return mobilenet_v2(shape)


def _bert(layers: int, width: int, heads: int) -> Callable[[Shape], onnx.ModelProto]:
    def builder(shape: Shape) -> onnx.ModelProto:
        from crosstune.frontend.zoo.bert import bert

        return bert(shape, layers, width, heads, _POSITIONS)

    return builder


ZOO: Mapping[str, ZooEntry] = {
    "resnet18": ZooEntry("ResNet-18, 12M weights", _IMAGE, _resnet((2, 2, 2, 2))),
    "resnet50": ZooEntry("ResNet-50, 26M weights", _IMAGE, _resnet((3, 4, 6, 3), 64)),
    "resnext50": ZooEntry("ResNeXt-50 32x4d, 25M weights", _IMAGE, _resnet((3, 4, 6, 3), 128, 32)),
    "mobilenetv2": ZooEntry("MobileNet-V2, 3.5M weights", _IMAGE, _mobilenet_v2),
    "bert-tiny": ZooEntry("BERT, 2 layers of 128, 4.4M weights", _TEXT, _bert(2, 128, 2)),
    "bert-base": ZooEntry("BERT, 12 layers of 768, 109M weights", _TEXT, _bert(12, 768, 12)),
}


def input_shapes(name: str, shapes: Mapping[str, Shape] | None = None) -> dict[str, Shape]:
    """The network's default input shapes, overridden by `shapes`."""
    label = f"zoo:{name}"
    if name not in ZOO:
        raise ModelError(f"{label}: the zoo has no such network. Choose one of {', '.join(ZOO)}.")
    bound = bind_shapes(label, ZOO[name].dims, shapes or {}, _DEFAULTS)
    batch, tokens = (max(x) if isinstance(x, range) else x for x in bound.get("input_ids", (1, 1)))
    if tokens > _POSITIONS:
        raise UsageError(
            f"{label}: a sequence of {tokens} tokens is longer than the {_POSITIONS} positions "
            f"that BERT has. Pass at most --shape input_ids={batch}x{_POSITIONS}."
        )
    return bound


def build(name: str, shapes: Mapping[str, Shape] | None = None) -> onnx.ModelProto:
    """The network with static input shapes, but for ranges. Its weights are the same at all."""
    (first, *_), (names, *_) = input_shapes(name, shapes).values(), ZOO[name].dims.values()
    pairs: Iterable[tuple[Any, Any]] = zip(first, names, strict=True)
    return ZOO[name].builder(tuple(dim if isinstance(x, range) else x for x, dim in pairs))
