"""Tells whether a user has named a language model, and finds or makes its ONNX file."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from crosstune.frontend.decoder.folder import FILES, GENAI, SETTINGS, Folder, is_causal
from crosstune.frontend.decoder.interface import Interface, interface_of
from crosstune.frontend.export_cache import cached_export, require_transformers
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
    fetch: Callable[[], object] = list
    path: Path | None = Path(name).absolute()
    if name.startswith("hf:"):
        from crosstune.frontend import hub

        path = hub.download_causal(name.removeprefix("hf:"), is_causal)
        fetch = partial(hub.download_beside, name.removeprefix("hf:"), FILES)
    if not path or name.endswith(".pt2"):
        return None
    folder = Folder(path, name)
    if is_export := path.is_dir() and any(path.glob("*.safetensors")):
        if not is_causal(settings := folder.json(SETTINGS)):
            return None
        require_transformers(name)
        files = sorted([*path.glob("*.safetensors"), path / SETTINGS])
        key = "causal", [(str(x.resolve()), x.stat().st_mtime_ns, x.stat().st_size) for x in files]
        path = cached_export(key, partial(_export, path, settings, name), name)
    elif (path / GENAI).exists():
        path /= "model.onnx"
    if path.is_dir() or not (interface := interface_of(read_skeleton(path, name).graph)):
        return None
    fetch()
    return LanguageModel(name, path, interface, folder, is_export)


def _export(folder: Path, settings: dict[str, object], label: str, to: Path) -> None:
    from crosstune.frontend.decoder.export import export_causal  # It loads torch.

    export_causal(folder, settings, label, to)
