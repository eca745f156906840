"""NumPy's arrays, and named ones in .npz files."""

from __future__ import annotations

import os
import zipfile
import zlib
from collections.abc import Mapping
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from crosstune.errors import UsageError

Array = NDArray[Any]


def read_arrays(path: str | os.PathLike[str]) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name))
                for name in archive.namelist()
            }
    except (OSError, EOFError, ValueError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(
            f"{path}: it cannot be read as arrays ({reason}). Write it with "
            "numpy.savez(path, NAME=array), with one array of numbers for each input."
        ) from None


def write_arrays(file: IO[bytes], arrays: Mapping[str, Array]) -> None:
    """Not by `numpy.savez`, which takes an array named `file` for its own argument."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
