from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def home(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    """Keeps zoo files out of the user's cache."""
    monkeypatch.setenv("CROSSTUNE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"
