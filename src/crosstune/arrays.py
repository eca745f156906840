"""NumPy's arrays, and named ones in .npz files."""

from __future__ import annotations

import functools
import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from .errors import UsageError

Array = NDArray[Any]


@functools.cache
def array_type(dtype: str) -> np.dtype[Any]:
    """That of a model's inputs and outputs. For bfloat16 it is the one that ONNX uses."""
    if dtype != "bfloat16":
        return np.dtype(dtype)
    try:
        import ml_dtypes
    except ImportError:
        raise UsageError("The model has bfloat16 tensors. Run `pip install ml_dtypes`.") from None
    found: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return found


def resized(array: Array, shape: Sequence[int]) -> Array:
    """Each axis is cut short, or repeated. An empty array gives zeros."""
    if not array.size:
        return np.zeros(shape, array.dtype)
    places = np.ix_(*(np.arange(new) % old for new, old in zip(shape, array.shape, strict=True)))
    return np.asarray(array[places], order="C")


def with_pasts_of(length: int, feed: Mapping[str, Array]) -> dict[str, Array]:
    """Cuts or repeats a language model's pasts, its only inputs of four axes, to that length."""
    return {
        name: resized(x, (*x.shape[:2], length, x.shape[3])) if x.ndim == 4 else x
        for name, x in feed.items()
    }


def read_arrays(path: str | os.PathLike[str]) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            return {
                name.removesuffix(".npy"): read_array(archive.open(name))
                for name in archive.namelist()
            }
    except (OSError, EOFError, ValueError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(
            f"{path}: it cannot be read as arrays ({reason}). Write it with "
            "numpy.savez(path, NAME=array), with one array of numbers for each input."
        ) from None


def read_array(file: IO[bytes]) -> Array:
    """NumPy saves a bfloat16 as two bytes of no type."""
    array = np.lib.format.read_array(file)
    return array.view(array_type("bfloat16")) if array.dtype.str == "|V2" else array


def write_arrays(file: IO[bytes], arrays: Mapping[str, Array]) -> None:
    """Not by `numpy.savez`, which takes an array named `file` for its own argument."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
