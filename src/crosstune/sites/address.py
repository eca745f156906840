"""The value of `--on`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote, urlsplit

from crosstune.errors import UsageError

_OPTIONS = {"ssh": {"python"}, "ray": {"device"}}
_FORMS = "local, ssh://[USER@]HOST[:PORT][/FOLDER][?python=PATH] or ray://HOST[:PORT][?device=NAME]"


@dataclass(frozen=True)
class SiteAddress:
    text: str = "local"
    scheme: str = "local"
    host: str = ""
    user: str = ""
    port: int | None = None
    path: str = ""
    options: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return self.text


def parse_address(text: str | None) -> SiteAddress:
    if text in (None, "local"):
        return SiteAddress()
    try:
        url = urlsplit(text) if isinstance(text, str) else urlsplit("")
        if url.password is not None:
            raise UsageError("A password does not belong in --on. ssh asks for one itself.")
        options = dict(parse_qsl(url.query.replace("+", "%2B"), strict_parsing=True))
        # Not `url.hostname`, which is in lower case: ssh's configuration tells the two apart.
        place = url.netloc.rpartition("@")[2]
        host = (place if url.port is None else place.rpartition(":")[0]).strip("[]")
        user, path = unquote(url.username or ""), unquote(url.path).rstrip("/")
        known = options.keys() <= _OPTIONS[url.scheme] and not url.fragment
        if host and known and (url.scheme == "ssh" or not (user or path)):
            path = path[1:] if path.startswith("/~") else path
            return SiteAddress(str(text), url.scheme, host, user, url.port, path, options)
    except UsageError:
        raise
    except (KeyError, ValueError):
        pass
    raise UsageError(f"{text!r} is no place to measure on. Use {_FORMS}.")
