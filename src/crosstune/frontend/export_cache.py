"""Keeps the ONNX exports that are made from safetensors, which take a minute each."""

from __future__ import annotations

import hashlib
import importlib.metadata
import importlib.util
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from crosstune.errors import ModelError, UsageError
from crosstune.records.home import cache_folder

REFUSAL = "refusal.txt"  # Where an export in another process leaves its error.
_VERSION = 1  # Raised when an export would come out differently.


def cached_export(key: Sequence[object], export: Callable[[Path], None], label: str) -> Path:
    """`export` writes model.onnx into a folder, unless it has done so for this key before."""
    key = _VERSION, *map(importlib.metadata.version, ("torch", "transformers")), *key
    home = cache_folder() / "hub" / hashlib.sha256(repr(key).encode()).hexdigest()[:24]
    if not home.exists():
        try:
            home.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=home.parent) as scratch:
                (draft := Path(scratch) / "export").mkdir()
                export(draft)
                if not home.exists():  # Another process may have made it meanwhile.
                    shutil.move(draft, home)
        except OSError as error:
            raise UsageError(
                f"{label}: its export cannot be written to {home.parent} ({error.strerror}). Set "
                "CROSSTUNE_HOME to a writable folder with free space."
            ) from None
    return home / "model.onnx"


def require_transformers(label: str) -> None:
    if not importlib.util.find_spec("transformers"):
        raise ModelError(
            f"{label}: the repository has only safetensors, which need the `transformers` extra. "
            'Run `pip install "transformers>=5"`.'
        )
