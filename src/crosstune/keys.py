"""The hashes that records are stored under. A key that moves loses its records.

A keyed dataclass says in `ORIGINAL_FIELDS` how many fields it was first released with. Those are
always hashed. A later one goes after them, and is hashed only where it differs from its default.
"""

import dataclasses
import hashlib
import json
from typing import Any

from crosstune.sizes import Size


def key_of(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, default=_hashed_fields)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _hashed_fields(value: Any) -> dict[str, Any] | str:
    if isinstance(value, Size):
        return repr(value)
    return {
        field.name: getattr(value, field.name)
        for number, field in enumerate(dataclasses.fields(value))
        if number < value.ORIGINAL_FIELDS
        or (field.compare and getattr(value, field.name) != field.default)
    }
