"""Downloads a Hugging Face repository's float32 ONNX export, or one of its files by name."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors

from crosstune.errors import ModelError
from crosstune.frontend.shapes import Dims
from crosstune.frontend.skeleton import read_skeleton
from crosstune.frontend.weights import external_files

_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/((?:\w[\w.+-]*/)*\w[\w.+-]*\.onnx))?")
_USUAL_FILES = ("onnx/model.onnx", "model.onnx")
# Suffixes of exports that are quantised, in half precision or optimised for one runtime.
_VARIANT = re.compile(r"[_.-](b?fp?16|q?u?int\d|q\d|bnb4|quant|O\d)", re.IGNORECASE)
_BATCHES = range(1, 33)
_TOKENS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")


def download(spec: str) -> Path:
    """Of OWNER/NAME or OWNER/NAME/FILE: its path in the hub's cache, beside its external data."""
    label = f"hf:{spec}"
    if not (match := _NAME.fullmatch(spec)):
        raise ModelError(
            f"{label}: this is not a repository's name. Write hf:OWNER/NAME, such as "
            "hf:Xenova/all-MiniLM-L6-v2, or hf:OWNER/NAME/FILE.onnx."
        )
    repository, name = match.groups()
    with _refusals(label):
        name, path = (
            _download_file(repository, name, label) if name else _download_export(repository, label)
        )
        for location in external_files(read_skeleton(path, label), label):
            if location != path.name:
                _fetch(repository, str(PurePosixPath(name).parent / location))
    return path


def configured_shapes(spec: str, declared: Mapping[str, Dims | None]) -> dict[str, Any]:
    """For the inputs of text and image models, as far as the repository's configuration says."""
    repository = "/".join(spec.split("/")[:2])
    config, tokenizer = (_settings(repository, x) for x in ("config.json", "tokenizer_config.json"))
    # RoBERTa's positions start after its padding's, so its tokenizer has the lower limit.
    limits = config.get("max_position_embeddings"), config.get("n_positions")
    lengths = [x for x in (*limits, tokenizer.get("model_max_length")) if type(x) is int]
    usual: dict[str, tuple[Any, ...]] = {}
    if any(limits) and lengths:
        usual |= dict.fromkeys(_TOKENS, (_BATCHES, range(1, min(lengths) + 1)))
    if type(side := config.get("image_size")) is int:
        usual["pixel_values"] = _BATCHES, config.get("num_channels", 3), side, side
    return {
        name: tuple(x if isinstance(x, int) else y for x, y in zip(dims, usual[name], strict=True))
        for name, dims in declared.items()
        if dims and len(dims) == len(usual.get(name, ()))
    }


def _settings(repository: str, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(_fetch(repository, name).read_bytes()))
    except Exception:  # Without them, the user is asked for the sizes.
        return {}


def _download_file(repository: str, name: str, label: str) -> tuple[str, Path]:
    try:
        return name, _fetch(repository, name)
    except errors.RemoteEntryNotFoundError:
        exports = ", ".join(x for x in _files(repository) if x.endswith(".onnx")) or "none"
        raise ModelError(
            f"{label}: the repository has no such file. Its ONNX files are: {exports}."
        ) from None


def _download_export(repository: str, label: str) -> tuple[str, Path]:
    # Asking by name spares a listing of the repository.
    for name in _USUAL_FILES:
        if isinstance(huggingface_hub.try_to_load_from_cache(repository, name), str):
            return name, _fetch(repository, name)
    name = _choose(_files(repository), label)
    return name, _fetch(repository, name)


def _files(repository: str) -> list[str]:
    """The repository's files, or its cached exports if the hub cannot be asked."""
    try:
        return huggingface_hub.list_repo_files(repository)
    except errors.RepositoryNotFoundError:
        raise
    except Exception:
        if cached := _cached_exports(repository):
            return cached
        raise


def _cached_exports(repository: str) -> list[str]:
    try:
        repositories = huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE).repos
    except errors.CacheNotFound:
        return []
    return sorted(
        str(file.file_path.relative_to(revision.snapshot_path))
        for cached in repositories
        if (cached.repo_type, cached.repo_id) == ("model", repository)
        for revision in cached.revisions
        if "main" in revision.refs
        for file in revision.files
        if file.file_name.endswith(".onnx") and not _VARIANT.search(file.file_name)
    )


def _fetch(repository: str, name: str) -> Path:
    return Path(huggingface_hub.hf_hub_download(repository, name))


def _choose(files: Sequence[str], label: str) -> str:
    exports = [name for name in files if name.endswith(".onnx")]
    plain = [name for name in exports if not _VARIANT.search(PurePosixPath(name).name)]
    usual = [name for name in _USUAL_FILES if name in plain]
    if usual or len(plain) == 1:
        return (usual or plain)[0]
    if plain:
        raise ModelError(
            f"{label}: the repository has several ONNX models ({', '.join(plain)}). "
            f"Name the one that you want, as in {label}/{plain[0]}."
        )
    only = f", only {', '.join(exports)}" if exports else ""
    raise ModelError(
        f"{label}: the repository has no float32 ONNX export{only}. "
        + (f"Name one, as in {label}/{exports[0]}, or make" if exports else "Make")
        + " one with `optimum-cli export onnx` and pass its path."
    )


@contextmanager
def _refusals(label: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except errors.GatedRepoError:
        raise ModelError(
            f"{label}: the repository is gated. "
            "Accept its terms on Hugging Face, then run `hf auth login`."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ModelError(
            f"{label}: Hugging Face has no such repository. "
            "Check the name, or run `hf auth login` if it is private."
        ) from None
    except errors.RemoteEntryNotFoundError:
        raise ModelError(
            f"{label}: the repository lacks a file that its ONNX export needs. "
            "Export the model yourself and pass its path."
        ) from None
    except Exception as error:
        # The hub lets its HTTP client's errors through, and they share no base with its own.
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ModelError(
            f"{label}: the download failed ({reason}). Check the name and the connection, "
            "or download the ONNX file yourself and pass its path."
        ) from error
