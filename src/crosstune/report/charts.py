"""HTML and SVG as element trees, in which a name from a model can only ever be text."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from crosstune.report.text import printable

_WIDTH, _HEIGHT = 520, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 505, 12, 256


def tag(name: str, /, *content: Element | str, **attributes: object) -> Element:
    """An attribute's underscores become hyphens, and `class_` becomes `class`."""
    named = {key.rstrip("_").replace("_", "-"): str(value) for key, value in attributes.items()}
    element = Element(name, named)
    for part in content:
        if not isinstance(part, str):
            element.append(part)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + printable(part)
        else:
            element.text = (element.text or "") + printable(part)
    return element


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: Sequence[float]
    scale: Callable[[float], float] = float

    def share(self, value: float) -> float:
        low, high = self.scale(self.low), self.scale(self.high)
        return (self.scale(value) - low) / (high - low)


def linear_axis(title: str, most: float) -> Axis:
    """From zero."""
    power = 10 ** math.floor(math.log10(most / 5))
    step = next(power * n for n in (1, 2, 5, 10) if power * n * 6 >= most)
    ticks = [step * n for n in range(math.ceil(most / step) + 1)]
    return Axis(title, 0, ticks[-1], ticks)


def log_axis(title: str, values: Sequence[float]) -> Axis:
    low, high = math.floor(math.log10(min(values))), math.floor(math.log10(max(values))) + 1
    ticks = [10.0**n for n in range(low, high + 1)]
    return Axis(title, ticks[0], ticks[-1], ticks, math.log10)


class Chart:
    def __init__(self, label: str, x: Axis, y: Axis) -> None:
        self._x, self._y = x, y
        self.svg = tag("svg", viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=label)
        for value in x.ticks:
            self.line([(value, y.low), (value, y.high)], "grid")
            self._text(f"{value:g}", self._at(value, y.low)[0], _BOTTOM + 16, "middle")
        for value in y.ticks:
            self.line([(x.low, value), (x.high, value)], "grid")
            self._text(f"{value:g}", _LEFT - 6, self._at(x.low, value)[1] + 4, "end")
        self._text(x.title, (_LEFT + _RIGHT) / 2, _HEIGHT - 8, "middle")
        self._text(y.title, -(_TOP + _BOTTOM) / 2, 14, "middle", transform="rotate(-90)")

    def _at(self, x: float, y: float) -> tuple[float, float]:
        across = _LEFT + (_RIGHT - _LEFT) * self._x.share(x)
        return round(across, 1), round(_BOTTOM - (_BOTTOM - _TOP) * self._y.share(y), 1)

    def _text(self, text: str, x: float, y: float, anchor: str, **more: str) -> None:
        self.svg.append(tag("text", text, x=x, y=y, text_anchor=anchor, **more))

    def label(self, text: str, x: float, y: float) -> None:
        across, down = self._at(x, y)
        self._text(text, across + 5, down + 12, "start")

    def line(self, points: Sequence[tuple[float, float]], style: str) -> None:
        text = " ".join("{},{}".format(*self._at(*point)) for point in points)
        self.svg.append(tag("polyline", points=text, class_=style))

    def dot(self, x: float, y: float, radius: float, hint: str) -> None:
        across, down = self._at(x, y)
        self.svg.append(tag("circle", tag("title", hint), cx=across, cy=down, r=round(radius, 1)))
