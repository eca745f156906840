"""Where crosstune keeps what it has measured and learnt."""

import os
from pathlib import Path

import platformdirs


def home() -> Path:
    """`CROSSTUNE_HOME`, or else the platform's user data folder. It may not exist yet."""
    if chosen := os.environ.get("CROSSTUNE_HOME"):
        return Path(chosen).expanduser().absolute()
    return platformdirs.user_data_path("crosstune", appauthor=False)
