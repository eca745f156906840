"""Opens a tuned model of any kind."""

from __future__ import annotations

import importlib.util
import os
from pathlib import Path
from typing import Any

from ..errors import ArtifactError
from . import cpu
from .artifact import GRAPH, ArtifactReader, read_artifact
from .decoder import Decoder
from .model import Model
from .parted_model import OutrunModel, PartedModel


def load(
    path: str | os.PathLike[str],
    *,
    threads: int | None = None,
    streams: int = 1,
    shared: bool | None = None,
) -> Model:
    """Opens a file that `tune` wrote. It holds native code, so load only files that you trust.

    Up to `streams` calls run side by side, and divide `threads` among them. By default each gets
    the threads that the model was tuned for, as far as this process has cores. Unless `shared` is
    false, the weights are mapped from the file, which must then not be written over in place. A
    GPU's model ignores all three.
    """
    threads = None if threads is None else cpu.checked_threads(threads)
    streams = cpu.checked_threads(streams, "Streams")
    with read_artifact(Path(path)) as artifact:
        return model_of(artifact, threads, streams, shared)


def model_of(artifact: ArtifactReader, threads: int | None = None, *options: Any) -> Model:
    kind: type[Model] = Model
    if artifact.parts:
        kind = PartedModel
    elif "decoder" in artifact.manifest:
        kind = Decoder
    elif artifact.has(GRAPH) and importlib.util.find_spec("onnxruntime"):
        kind = OutrunModel
    model = kind(artifact, threads, *options)
    model._reopening = _reopen, (artifact.path, artifact.fingerprint, threads, *options)
    return model


def _reopen(path: Path, fingerprint: list[int], *options: Any) -> Model:
    with read_artifact(path) as artifact:
        if artifact.fingerprint != fingerprint:
            raise ArtifactError("it has changed since the model was pickled. Load it again")
        return model_of(artifact, *options)
