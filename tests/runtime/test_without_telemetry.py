import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import os, sys
def show(when):
    print(when, os.environ.get("ORT_DISABLE_TELEMETRY"))
def watch(event, about):
    if event == "import" and about[0] == "onnxruntime":
        sys.exit(show("imported"))
sys.addaudithook(watch)
import crosstune
crosstune.load(sys.argv[1])
show("loaded")
import crosstune.check.reference
"""


@pytest.mark.parametrize(("given", "used"), [(None, "1"), ("0", "0")])
def test_telemetry_is_off_by_the_time_of_the_import_unless_the_user_has_chosen(given, used):
    """The script ends just before the import, so that nothing is ever sent."""
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": given}
    model = Path(__file__).parents[1] / "release" / "fixtures" / "model.ct"
    shown = subprocess.check_output(
        [sys.executable, "-c", SCRIPT, model],
        env={name: value for name, value in environment.items() if value is not None},
        text=True,
    )
    assert shown.splitlines() == [f"loaded {given}", f"imported {used}"]
