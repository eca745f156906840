from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def home(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    """Keeps records and zoo files out of the user's own folders."""
    monkeypatch.setenv("CROSSTUNE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


pytest.register_assert_rewrite("tests.sites.contract")
