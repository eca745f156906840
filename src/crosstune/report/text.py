"""Makes a name from a model safe to show."""


def printable(text: str) -> str:
    """Control characters, which could steer a terminal, become escapes such as `\\x1b`."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)
