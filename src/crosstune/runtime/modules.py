"""A GPU's counterpart of a shared library: a zip of modules that were compiled apart."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Sequence
from typing import Any

from .cuda import Gpu, Handle


def pack(objects: Sequence[bytes]) -> bytes:
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for number, code in enumerate(objects):
            archive.writestr(zipfile.ZipInfo(str(number)), code)
    return file.getvalue()


class Modules:
    """The modules in such a zip. Each is loaded when one of its functions is first asked for."""

    def __init__(self, gpu: Gpu, code: bytes) -> None:
        with zipfile.ZipFile(io.BytesIO(code)) as archive:
            self._objects = [archive.read(name) for name in archive.namelist()]
        self._gpu = gpu
        self._loaded: dict[bytes, Handle] = {}

    def function(self, symbol: str) -> Any:
        for code in self._objects:
            if symbol.encode() in code:
                if code not in self._loaded:
                    self._loaded[code] = self._gpu.load(code)
                if function := self._gpu.function(self._loaded[code], symbol):
                    return function
        raise KeyError(symbol)
