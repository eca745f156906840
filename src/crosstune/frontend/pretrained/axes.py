"""The axes of a pretrained model's inputs: their names, their sizes, and those to trace it at."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from crosstune.errors import ModelError, UsageError
from crosstune.frontend.configuration import TOKENS
from crosstune.frontend.shapes import bind_shapes

# An axis with no name has one extent only.
_NAMES = {
    **dict.fromkeys((*TOKENS, "input_values"), ("batch", "length", "")),
    "decoder_input_ids": ("batch", "decoder_length"),
    "input_features": ("batch", "", ""),
    "pixel_values": ("batch", "", "height", "width"),
    "pixel_mask": ("batch", "height", "width"),
}
# Small, so that a trace is quick, and unlike one another.
_TRACED = {"batch": 2, "images": 3, "decoder_length": 5, "length": 11, "height": 254, "width": 286}
_TRACED_SAMPLES = 1600  # Of sound.

Axes = dict[str, list[int | str]]  # For each input, a fixed extent or a name for each axis.
Shapes = Mapping[str, Sequence[Any]]  # An extent is an int or a range.


def wanted_axes(
    names: Sequence[str], given: Shapes, usual: Shapes, label: str
) -> tuple[Axes, dict[str, range]]:
    """Returns the axes of the inputs with these names, and the range of each one that varies.

    The shapes that the user has `given` come before the `usual` ones of the configuration. An axis
    that neither tells of varies and has no range, so that the user is asked for it.
    """
    axes = _named_axes(names, {**usual, **given}, label)
    sizes = _sizes(axes, usual)
    if given:
        # Inputs that the user leaves out keep the configuration's fixed sizes.
        fixed = {dim: size for dim, size in sizes.items() if isinstance(size, int)}
        declared = {name: tuple(dims) for name, dims in axes.items()}
        sizes = _sizes(axes, bind_shapes(label, declared, dict(given), fixed))  # type: ignore[arg-type]
    for dims in axes.values():
        dims[:] = [size if isinstance(size := sizes.get(str(x)), int) else x for x in dims]
    return axes, {dim: size for dim, size in sizes.items() if isinstance(size, range)}


def _named_axes(names: Sequence[str], shapes: Shapes, label: str) -> Axes:
    if not names or names[0] not in _NAMES:
        raise ModelError(
            f"{label}: it is no model of text, images or sound that is known. Load it yourself, "
            "and pass it to `crosstune.tune` with example inputs."
        )
    axes: Axes = {}
    for name in names:
        shape = shapes.get(name) or shapes.get("pixel_values" if "pixel" in name else names[0])
        if not shape or (name in shapes and not 2 <= len(shape) <= len(_NAMES[name])):
            raise UsageError(
                f"{label}: the sizes of {name} are not known. Give them with --shape {name}=..."
            )
        pairs = zip(_NAMES[name], shape, strict=False)
        axes[name] = [dim or (n[0] if isinstance(n, range) and n else n) for dim, n in pairs]
    if "input_ids" in axes and "pixel_values" in axes:
        axes["pixel_values"][0] = "images"
    return axes


def _sizes(axes: Axes, shapes: Shapes) -> dict[str, Any]:
    """Returns the size of each named axis. It is that in the first input that has the axis."""
    pairs = (zip(dims, shapes.get(name, ()), strict=False) for name, dims in axes.items())
    return {dim: n for each in reversed(list(pairs)) for dim, n in each if isinstance(dim, str)}


def traced_sizes(axes: Axes, ranges: Mapping[str, range]) -> dict[str, int]:
    """Returns a size within its range for each axis that varies.

    If it can be, it is unlike the others, and not 1, which the exporter would take for a constant.
    """
    usual = _TRACED | ({"length": _TRACED_SAMPLES} if "input_values" in axes else {})
    sizes: dict[str, int] = {}
    for dim in dict.fromkeys(x for dims in axes.values() for x in dims if isinstance(x, str)):
        values = ranges.get(dim, [usual[dim]])
        sizes[dim] = min((n < 2, n in sizes.values(), abs(n - usual[dim]), n) for n in values)[-1]
    return sizes


def shapes_at(axes: Axes, sizes: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
    return {
        name: tuple(sizes[dim] if isinstance(dim, str) else dim for dim in dims)
        for name, dims in axes.items()
    }


def name_axes(path: Path, axes: Axes) -> None:
    """The exporter makes up a name for each input's axis, which would not tie them together."""
    model, names = onnx.load(path, load_external_data=False), dict[str, str]()
    for value in model.graph.input:
        for dim, name in zip(value.type.tensor_type.shape.dim, axes[value.name], strict=True):
            names |= {dim.dim_param: str(name)} if dim.dim_param else {}
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in names:
                dim.dim_param = names[dim.dim_param]
    path.write_bytes(model.SerializeToString())
