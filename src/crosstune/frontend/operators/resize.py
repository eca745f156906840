"""Resize, as look-ups whose positions and weights are worked out here, once.

Along an axis whose size varies, the model works them out as it runs, by the same steps.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crosstune.frontend.limits import check_nodes, check_size
from crosstune.frontend.operators.call import Call, Converter
from crosstune.frontend.operators.tensor import (
    Tensor,
    along,
    apply,
    clip,
    constant,
    counting,
    where,
)
from crosstune.frontend.refusal import Refusal
from crosstune.sizes import Undecided, is_fixed, is_variable

Array = NDArray[Any]
_NEAR_A_HALF = 1e-6  # So near, it counts as one.
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x.astype(float) - 0.5 - _NEAR_A_HALF),
    "round_prefer_ceil": lambda x: np.floor(x.astype(float) + 0.5 + _NEAR_A_HALF),
}


class _Axis(NamedTuple):
    old: int
    new: int
    scale: Any  # None stands for new / old, where those vary.
    region: tuple[float, float]


def _scale(new: int, old: int) -> Any:
    if is_fixed((new, old)):
        return new / old
    return next((a / b for a in range(1, 33) for b in (1, 2, 4, 8) if new * b == old * a), None)


def _scaled(scale: float, old: int) -> Any:
    if not is_variable(old):
        return int(np.float32(scale) * old)
    above, below = float(scale).as_integer_ratio()
    if above * old.bounds[1] > 1 << 24:  # The product would round.
        raise Undecided
    return above * old // below


def _axes(c: Call) -> dict[int, _Axis]:
    """Those that change."""
    x, modern = c[0], c.opset >= 11 and c.node.op_type == "Resize"
    axes = [c.axis(axis) for axis in c.attr("axes", range(x.rank))]
    old = [x.shape[axis] for axis in axes]
    if sizes := c.setting("", 3):
        scales = list(map(_scale, sizes, old))
        if (policy := c.attr("keep_aspect_ratio_policy", "stretch")) != "stretch":
            scales = [{"not_larger": min, "not_smaller": max}[policy](scales)] * len(axes)
            sizes = [int(scales[0] * extent + 0.5) for extent in old]
    else:
        scales = c.setting("scales", 2 if modern else 1)
        sizes = list(map(_scaled, scales, old))
    check_size(sizes)
    cropped = c.attr("coordinate_transformation_mode") == "tf_crop_and_resize"
    region = c.setting("", 1) if cropped else [0] * len(axes) + [1] * len(axes)
    found = map(_Axis, old, sizes, scales, zip(region, region[len(axes) :], strict=False))
    return {a: x for a, x in zip(axes, found, strict=True) if x != (x.old, x.old, 1, (0, 1))}


def _origins(c: Call, axis: _Axis) -> Array:
    """Where each new position lies among the old ones.

    Every step is in float32, as in ONNX Runtime. That decides on which side of a tie it falls.
    """
    mode = c.attr("coordinate_transformation_mode", "half_pixel" if c.opset >= 11 else "asymmetric")
    old, new, scale, start, end = np.array(
        [axis.old, axis.new, axis.scale, *axis.region], np.float32
    )
    at, gaps = np.arange(axis.new, dtype=np.float32), max(new - 1, np.float32(1))
    cropped = (
        at * (end - start) * (old - 1) / gaps if new > 1 else at + (end - start) * (old - 1) / 2
    )
    by_mode = _usual_origins(at, old, scale, gaps, new > 1) | {
        "half_pixel_symmetric": old / 2 * (1 - new / (scale * old))
        + (at.astype(float) + 0.5) / scale
        - 0.5,
        "tf_crop_and_resize": start * (old - 1) + cropped,
    }
    return np.asarray(by_mode[mode], np.float32)


def _usual_origins(at: Any, old: Any, scale: Any, gaps: Any, is_long: Any) -> dict[str, Any]:
    """Of arrays, or of tensors."""
    centred = (at + 0.5) / scale - 0.5
    return {
        "asymmetric": at / scale,
        "align_corners": at * (old - 1) / gaps,
        "half_pixel": centred,
        "pytorch_half_pixel": centred * is_long,
        "tf_half_pixel_for_nn": (at + 0.5) / scale,
    }


def _varying_origins(c: Call, axis: _Axis) -> Tensor:
    old, new = (constant(extent, "float32") for extent in (axis.old, axis.new))
    scale, gaps = axis.scale or new / old, apply("maximum", new - 1, 1)
    at, is_long = counting(axis.new, dtype="float32"), (new > 1).cast("float32")
    mode = c.attr("coordinate_transformation_mode", "half_pixel" if c.opset >= 11 else "asymmetric")
    origins: Tensor | None = _usual_origins(at, old, scale, gaps, is_long).get(mode)
    if origins is None or c.attr("antialias") or c.attr("exclude_outside"):
        raise Undecided
    return origins


def _varying_nearest(c: Call, axis: _Axis) -> Tensor:
    origins, rounding = _varying_origins(c, axis), _rounding(c, axis)
    below, up = apply("floor", origins), 0.5 + _NEAR_A_HALF * (-1) ** rounding.endswith("ceil")
    is_up = origins - below > {"floor": 1, "ceil": 0}.get(rounding, up)
    return clip(below + is_up.cast("float32"), 0, axis.old - 1).cast("int64")


def _varying_taps(c: Call, axis: _Axis) -> Iterator[tuple[Tensor, Tensor]]:
    origins, cubic = _varying_origins(c, axis), c.attr("mode") == "cubic"
    below = apply("floor", origins)
    for tap in range(-cubic, 2 + cubic):
        distance = origins - below - tap if tap <= 0 else tap - (origins - below)
        near, far = cubic_weight(distance, c.attr("cubic_coeff_a", -0.75))
        weight = 1 - distance if not cubic else near if tap in (0, 1) else far
        yield clip(below + tap, 0, axis.old - 1).cast("int64"), weight


def _rounding(c: Call, axis: _Axis) -> str:
    usual = "round_prefer_floor" if c.opset >= 11 else "floor" if axis.scale >= 1 else "ceil"
    return str(c.attr("nearest_mode", usual))


def _nearest(c: Call, axis: _Axis) -> Tensor:
    if not is_fixed((axis.old, axis.new)):
        return _varying_nearest(c, axis)
    positions = _ROUNDINGS[_rounding(c, axis)](_origins(c, axis))
    return constant(np.clip(positions, 0, axis.old - 1), "int64")


def cubic_weight(distance: Any, a: float) -> tuple[Any, Any]:
    """Keys' kernel, for a distance of up to 1 and for one from 1 to 2."""
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    return near, (((distance - 5) * distance + 8) * distance - 4) * a


def _taps(c: Call, axis: _Axis) -> tuple[Array, Array]:
    """Positions and weights, with a row for each tap."""
    cubic, origins = c.attr("mode") == "cubic", _origins(c, axis).astype(float)
    narrowing = min(axis.scale, 1) if c.attr("antialias") else 1
    reach = math.ceil((1 + cubic) / narrowing)
    check_nodes(6 * reach)
    positions = np.floor(origins).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.abs(positions - origins) * narrowing
    weights = np.maximum(1 - distance, 0)
    if cubic:
        near, far = cubic_weight(distance, c.attr("cubic_coeff_a", -0.75))
        weights = np.where(distance <= 1, near, far * (distance < 2))
    if c.attr("exclude_outside"):
        weights *= (positions >= 0) & (positions < axis.old)
    total = weights.sum(axis=0)
    return np.clip(positions, 0, axis.old - 1), weights / np.where(total, total, 1)


def _resize(c: Call) -> Tensor:
    x, axes = c[0], _axes(c)
    # With channels last, as convolutions keep them, a look-up copies whole vectors.
    if channels_last := x.rank > 2 and 1 not in axes:
        x, axes = x.move(1, -1), {max(a - 1, 0): axis for a, axis in axes.items()}
    if c.attr("mode", "nearest") == "nearest":
        x = _looked_up(c, x, axes)
    elif x.dtype == "float32":
        x = _interpolated(c, x, axes)
    else:
        raise Refusal(f"it interpolates {x.dtype}, which runtimes round in different ways")
    if c.attr("coordinate_transformation_mode") == "tf_crop_and_resize":
        for a, axis in axes.items():
            outside = along((_origins(c, axis) < 0) | (_origins(c, axis) > axis.old - 1), a, x.rank)
            x = where(outside, c.attr("extrapolation_value", 0.0), x)
    return x.move(-1, 1) if channels_last else x


def _looked_up(c: Call, x: Tensor, axes: dict[int, _Axis]) -> Tensor:
    """One look-up, over all axes from the first that changes to the last."""
    if not axes:
        return x
    first, end = min(axes), max(axes) + 1
    positions = constant(0, "int64")
    for a in range(first, end):
        own = _nearest(c, axes[a]) if a in axes else counting(x.shape[a])
        positions = positions.reshape(*positions.shape, 1) * x.shape[a] + own
    return x.reshape(*x.shape[:first], -1, *x.shape[end:]).take(positions, first)


def _interpolated(c: Call, x: Tensor, axes: dict[int, _Axis]) -> Tensor:
    for a in sorted(axes, reverse=True):
        if is_fixed(axes[a][:2]):
            pairs = zip(*_taps(c, axes[a]), strict=True)
            taps = [(constant(at), constant(w, x.dtype)) for at, w in pairs if w.any()]
        else:
            taps = list(_varying_taps(c, axes[a]))
        lined_up = [-1 if axis == a else 1 for axis in range(x.rank)]
        terms = [x.take(positions, a) * weights.reshape(*lined_up) for positions, weights in taps]
        x = sum(terms[1:], terms[0])
    return x


CONVERTERS: dict[str, Converter] = {"Resize": _resize, "Upsample": _resize}
