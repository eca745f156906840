"""Nested Python values as JSON data that keeps their types, for the build cache.

Anything but a number, a string or None becomes a list that starts with its type's name. Decoding
makes only the classes that its caller lists, so unlike unpickling it runs no code of the data's.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from crosstune.sizes import Atom, Size

_SCALARS = bool, int, float, type(None)
_BUILT_IN: dict[str, Any] = {
    "tuple": lambda *items: items,
    "list": lambda *items: list(items),
    "set": lambda *items: set(items),
    "dict": lambda *items: dict(items),
    "range": range,
    "scalar": lambda dtype, value: np.dtype(dtype).type(value),
    "Size": Size,
    "Atom": Atom,
}


class NotPlain(TypeError):
    """A value cannot be encoded."""


def encode(value: Any, classes: tuple[type, ...]) -> Any:
    """Returns data for `json.dumps`. `classes` are the named tuples and dataclasses to allow."""
    kind = type(value)
    name = kind.__name__
    if kind in _SCALARS or isinstance(value, str):  # TVM's strings are of a subclass.
        return value
    if isinstance(value, np.bool_ | np.integer | np.floating):
        return ["scalar", value.dtype.name, value.item()]
    if kind is range:
        items = [value.start, value.stop, value.step]
    elif kind is dict:
        items = list(value.items())
    elif kind is Size:
        items = [value.terms]
    elif kind in classes and dataclasses.is_dataclass(value):
        items = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif kind in (tuple, list, set, Atom, *classes):
        items = value
    else:
        raise NotPlain(f"a {name} is not plain data")
    return [name, *(encode(item, classes) for item in items)]


def decode(data: Any, classes: tuple[type, ...]) -> Any:
    """Returns the value that `encode` made the data from."""
    makers: Mapping[str, Any] = _BUILT_IN | {kind.__name__: kind for kind in classes}

    def decoded(item: Any) -> Any:
        return makers[item[0]](*map(decoded, item[1:])) if isinstance(item, list) else item

    return decoded(data)
