"""The tokens that a language model has read, with the cache that it keeps of them."""

from __future__ import annotations

import weakref
from ctypes import byref, c_char_p, c_void_p
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..errors import CrosstuneError, UsageError
from .cpu_engine import CpuEngine

_NO_RESOURCES = 5


def checked_tokens(tokens: NDArray[Any], vocabulary: int) -> NDArray[np.int64]:
    if (outside := tokens[(tokens < 0) | (tokens >= vocabulary)]).size:
        raise UsageError(
            f"Token {outside[0]} is outside the vocabulary. Keep ids from 0 to {vocabulary - 1}."
        )
    return np.require(tokens, np.int64, ("C", "A"))


def require_room(length: int, count: int, context: int) -> None:
    if length + count > context:
        raise UsageError(
            f"The context holds {context} tokens, and {count} more after {length} do not fit. "
            "Use fewer, or tune the model again with a larger --context."
        )


class Sequence:
    """Made by `Model.sequence`. It takes one call at a time, and an error leaves it as it was."""

    def __init__(self, engine: CpuEngine, context: int, vocabulary: int, width: int) -> None:
        self._context, self._vocabulary, self._width = context, vocabulary, width
        self._c = engine.c
        self._handle = c_void_p()
        self._call(self._c.sequence_open, engine.handle, byref(self._handle))
        weakref.finalize(self, _close, engine, self._handle).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("A sequence cannot be copied or pickled. Extend a new one by its tokens.")

    @property
    def length(self) -> int:
        """The number of tokens that it holds."""
        return int(self._c.sequence_length(self._handle))

    @property
    def context(self) -> int:
        """The largest number of tokens that it can hold."""
        return self._context

    def __len__(self) -> int:
        return self.length

    def extend(self, token_ids: ArrayLike) -> NDArray[np.float32]:
        """Appends one token or several, and gives the logits that follow the last."""
        return self.extend_keeping(token_ids, 1).reshape(-1)

    def rewind(self, length: int) -> None:
        """Forgets all but the first `length` tokens."""
        if not (isinstance(length, Integral) and 0 <= length <= self.length):
            raise UsageError(f"Rewind to a length from 0 to {self.length}, not {length!r}.")
        self._call(self._c.sequence_rewind, self._handle, int(length))

    def extend_keeping(self, token_ids: ArrayLike, kept: int) -> NDArray[np.float32]:
        """As `extend`, but returns a row of logits for each of the last `kept` tokens."""
        try:
            tokens = np.atleast_1d(token_ids)
        except ValueError:
            tokens = np.empty(0)
        if tokens.dtype.kind not in "iu" or tokens.ndim > 1 or not tokens.size:
            raise UsageError("Extend a sequence by one token id, or by a flat list of one or more.")
        tokens = checked_tokens(tokens, self._vocabulary)
        require_room(self.length, len(tokens), self.context)
        logits = np.empty((kept, self._width), np.float32)
        arguments = tokens.ctypes.data, len(tokens), kept, logits.ctypes.data
        self._call(self._c.sequence_extend, self._handle, *arguments)
        return logits

    def _call(self, function: Any, *arguments: object) -> None:
        if status := function(*arguments, byref(message := c_char_p())):
            kind = CrosstuneError if status == _NO_RESOURCES else UsageError
            raise kind(f"The sequence is as it was: {(message.value or b'').decode().rstrip('.')}.")


def _close(engine: CpuEngine, handle: c_void_p) -> None:
    """Takes the engine so that the model stays open for as long as the sequence does."""
    engine.c.sequence_close(handle)
