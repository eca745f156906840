"""Why a part of a model cannot be compiled."""

from crosstune.errors import ModelError


class Refusal(ValueError):
    """Its text is a clause of our own, which a `ModelError` shows after the name of the part."""


class TooLarge(Refusal):
    """No other runtime is asked to try it."""


class Unsupported(ModelError):
    """The model is whole but cannot be compiled, so ONNX Runtime may take a part of it.

    `reason` is a clause on the node at fault.
    """

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason or message
