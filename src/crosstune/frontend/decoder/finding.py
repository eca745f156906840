"""Tells whether a user has named a language model, and finds or makes its ONNX file."""

from __future__ import annotations

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

from crosstune.errors import ModelError
from crosstune.frontend.configuration import genai_file
from crosstune.frontend.decoder.folder import FILES, GENAI, SETTINGS, Folder, is_causal
from crosstune.frontend.decoder.interface import Interface, interface_of
from crosstune.frontend.export_cache import REFUSAL, cached_export, require_transformers
from crosstune.frontend.skeleton import read_skeleton


class LanguageModel(NamedTuple):
    name: str
    path: Path
    interface: Interface
    folder: Folder
    is_export: bool  # Ours, from safetensors.


def find_language_model(spec: object) -> LanguageModel | None:
    if not isinstance(spec, str | os.PathLike) or (name := os.fspath(spec)).startswith("zoo:"):
        return None
    path: Path | None = Path(name).absolute()
    if is_on_hub := name.startswith("hf:"):
        from crosstune.frontend import hub

        path = hub.download_causal(name.removeprefix("hf:"), is_causal)
    if not path or name.endswith(".pt2"):
        return None
    folder = Folder(path, name)
    if is_export := path.is_dir() and any(path.glob("*.safetensors")):
        if not is_causal(folder.json(SETTINGS)):
            return None
        require_transformers(name)
        path = cached_export(path, ["causal", folder.longest], partial(_export, path, name), name)
    elif (path / GENAI).exists():
        path /= genai_file(folder.json(GENAI), name)
    if path.is_dir() or not (interface := interface_of(read_skeleton(path, name).graph)):
        return None
    if is_on_hub:
        hub.download_beside(name.removeprefix("hf:"), FILES)
    return LanguageModel(name, path, interface, folder, is_export)


def _export(folder: Path, label: str, to: Path) -> None:
    """In another process, since PyTorch's exporter holds on to a model for good."""
    module = f"{__package__}.export"
    done = subprocess.run(
        [sys.executable, "-P", "-m", module, folder, label, to, str(os.getpid())],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    if (refusal := to / REFUSAL).exists():
        raise ModelError(refusal.read_text("utf-8"))
    if done.returncode:
        reason = (done.stderr.decode(errors="replace").strip().splitlines() or ["it was killed"])[
            -1
        ]
        raise ModelError(
            f"{label}: its export to ONNX failed ({reason}). Check that there is free memory, and "
            "free space in CROSSTUNE_HOME."
        )
