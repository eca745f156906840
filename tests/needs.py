import os

import pytest


def require(present, what):
    """CI has installed everything, and so may skip nothing."""
    if not present:
        (pytest.fail if os.environ.get("CROSSTUNE_SKIP_NOTHING") else pytest.skip)(f"needs {what}")
