"""Where crosstune keeps what it has measured and learnt."""

import os
from pathlib import Path

import platformdirs


def _folder_in(variable: str) -> Path | None:
    chosen = os.environ.get(variable)
    return Path(chosen).expanduser().absolute() if chosen else None


def home() -> Path:
    """`CROSSTUNE_HOME`, or else the platform's user data folder. It may not exist yet."""
    return _folder_in("CROSSTUNE_HOME") or platformdirs.user_data_path("crosstune", appauthor=False)


def store_path() -> Path:
    return home() / "records.sqlite"


def store_files() -> list[Path]:
    """The store, and the files that SQLite may keep beside it."""
    store = os.path.realpath(store_path())
    return [Path(store + suffix) for suffix in ("", "-journal", "-wal", "-shm")]


def cache_folder() -> Path:
    """For what can be made again: inside `CROSSTUNE_HOME`, or else the user's cache folder."""
    chosen = _folder_in("CROSSTUNE_HOME")
    return chosen / "cache" if chosen else platformdirs.user_cache_path("crosstune").absolute()


def build_cache_folder() -> Path:
    """`CROSSTUNE_BUILD_CACHE`, or else `builds` in the cache folder. It may not exist yet."""
    return _folder_in("CROSSTUNE_BUILD_CACHE") or cache_folder() / "builds"
