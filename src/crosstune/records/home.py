"""Where crosstune keeps what it has measured and learnt."""

import os
from pathlib import Path

import platformdirs


def _chosen() -> Path | None:
    chosen = os.environ.get("CROSSTUNE_HOME")
    return Path(chosen).expanduser().absolute() if chosen else None


def home() -> Path:
    """`CROSSTUNE_HOME`, or else the platform's user data folder. It may not exist yet."""
    return _chosen() or platformdirs.user_data_path("crosstune", appauthor=False)


def store_path() -> Path:
    return home() / "records.sqlite"


def store_files() -> list[Path]:
    """The store, and the files that SQLite may keep beside it."""
    store = os.path.realpath(store_path())
    return [Path(store + suffix) for suffix in ("", "-journal", "-wal", "-shm")]


def cache_folder() -> Path:
    """For what can be made again: inside `CROSSTUNE_HOME`, or else the user's cache folder."""
    chosen = _chosen()
    return chosen / "cache" if chosen else platformdirs.user_cache_path("crosstune").absolute()
