"""Checks on the options that several commands have."""

from collections.abc import Collection

from crosstune.errors import UsageError


def check_choice(what: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise UsageError(f"{name!r} is no {what}. Use one of {', '.join(known)}.")


def check_share(option: str, share: float) -> None:
    if not 0 < share <= 1:
        raise UsageError(f"{option} is {share:g}. Give a share above 0 and up to 1, such as 0.1.")
