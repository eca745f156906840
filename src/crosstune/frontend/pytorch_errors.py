"""Turns a failure inside PyTorch into one refusal."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator

from crosstune.errors import ModelError


@contextlib.contextmanager
def refusing(name: str, what: str) -> Iterator[None]:
    """PyTorch fails with any exception, and prints and logs at length about it."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    except Exception as error:
        cause = error.__cause__ or error
        reason = " ".join(str(cause).partition("While executing %")[0].split())[:300]
        raise ModelError(f"{name}: {what} ({type(cause).__name__}: {reason}).") from error
    finally:
        logging.disable(before)
