"""Keeps a command's output from replacing any file that the command reads.

Modules that are slow to import are needed only when the output exists already.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from crosstune.destination import Destination
from crosstune.errors import ArtifactError, ModelError
from crosstune.records.home import store_files

# Of the files beside a model that hold its configuration, its tokenizer and its chat template.
_SETTINGS_SUFFIXES = ".json", ".jinja", ".model", ".txt"


def open_destination(out: str | os.PathLike[str], is_cost_model: bool = False) -> Destination:
    """Refuses the store and the knowledge bases. A cost model may replace the user's own."""
    destination = Destination(out)
    for path in store_files():
        destination.refuse_if_same(path, "the store")
    if destination.exists():
        from crosstune.knowledge.base import SHIPPED, own_path

        for kind, path in SHIPPED.items():
            destination.refuse_if_same(path, "the shipped knowledge base")
            if not is_cost_model:
                destination.refuse_if_same(own_path(kind), "your knowledge base")
    return destination


def protect_input(destination: Destination, given: object, what: str) -> None:
    """Refuses the file that `given` names, or a file of the folder that it names.

    A tuned model in that folder may be replaced. What is no path, such as an array, is ignored.
    """
    if not isinstance(given, str | os.PathLike) or not _may_be_input(destination):
        return
    destination.refuse_if_same(path := Path(given), what)
    if path.is_dir():
        destination.refuse_if_inside(path, what)
        for file in (*path.glob("*"), *path.glob("*/*")):  # These may be links that lead outside.
            destination.refuse_if_same(file, f"a file of {what}")


def protect_model(destination: Destination, model: object) -> None:
    """Refuses any file of a model, which is named as for `tune`."""
    if not isinstance(model, str | os.PathLike) or not _may_be_input(destination):
        return
    if os.fspath(model).startswith("hf:"):
        from huggingface_hub import constants

        destination.refuse_if_inside(Path(constants.HF_HUB_CACHE), "the Hugging Face cache")
        return
    protect_input(destination, model, "the model")
    if (path := Path(model).absolute()).is_file():
        for file in _external_data(path):
            destination.refuse_if_same(file, "the model's external data")
        for file in _settings_beside(path):
            destination.refuse_if_same(file, f"the model's {file.name}")


def _may_be_input(destination: Destination) -> bool:
    """Whether the file exists, and is neither a tuned model nor empty, as `mktemp` leaves it."""
    if not destination.exists() or not destination.path.stat().st_size:
        return False
    from crosstune.runtime.artifact import read_artifact

    with contextlib.suppress(ArtifactError), read_artifact(destination.path):
        return False
    return True


def _external_data(model: Path) -> list[Path]:
    from crosstune.frontend.skeleton import read_skeleton
    from crosstune.frontend.weights import external_files

    try:
        names = external_files(read_skeleton(model, model.name), model.name)
    except ModelError:  # It is PyTorch's, or is refused when it is opened.
        return []
    return [model.parent / name for name in names]


def _settings_beside(model: Path) -> Iterator[Path]:
    """Repositories keep their exports in a folder `onnx`, and their settings above that."""
    folders = model.parents[:2] if model.parent.name == "onnx" else [model.parent]
    for folder in folders:
        yield from (file for file in folder.glob("*") if file.suffix in _SETTINGS_SUFFIXES)
