"""Why a part of a model cannot be compiled."""


class Refusal(ValueError):
    """Its text is a clause of our own, which a `ModelError` shows after the name of the part."""
