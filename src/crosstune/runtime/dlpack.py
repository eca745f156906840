"""CUDA tensors of other libraries, such as PyTorch, CuPy and JAX, through DLPack."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterable
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ..errors import UsageError
from ..rounding import numpy_type

_FIRST_GPU = 2, 0  # DLPack's code for CUDA, and the device's number.
_DEFAULT_STREAM = 1  # To DLPack, and to the driver too.
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BFLOAT, _BOOL = 4, 6


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("rank", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _described_by(capsule: Any) -> _DLTensor:
    return _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))


class DeviceTensor(NamedTuple):
    """A contiguous tensor in the GPU's memory."""

    address: int
    shape: tuple[int, ...]
    dtype: str
    owner: object  # The memory stays while this does.


class _AskedFor(Exception):
    """Carries the stream that a library wants a tensor on."""


class _Export:
    """What `from_dlpack` takes. With no tensor, it only finds out the library's stream."""

    def __init__(self, tensor: DeviceTensor | None = None) -> None:
        self._tensor = tensor

    def __dlpack_device__(self) -> tuple[int, int]:
        return _FIRST_GPU

    @property
    def __array_interface__(self) -> dict[str, Any]:
        assert self._tensor
        address, shape, dtype, _ = self._tensor
        return {"version": 3, "data": (address, False), "shape": shape, "typestr": _code(dtype)}

    def __dlpack__(self, *, stream: int | None = None, **_: Any) -> Any:
        """NumPy makes the capsule, and frees it safely from any thread. It reads no element."""
        if not self._tensor:
            raise _AskedFor(stream)
        capsule = np.asarray(self).__dlpack__()
        described = _described_by(capsule)
        described.device_type, described.device_id = _FIRST_GPU
        described.code = _BFLOAT if self._tensor.dtype == "bfloat16" else described.code
        return capsule


@cache
def _code(dtype: str) -> str:
    return numpy_type(dtype).str


class Caller:
    """The library that a call's tensors belong to, and the stream that it is working on."""

    def __init__(self, from_dlpack: Callable[[Any], Any]) -> None:
        self._from_dlpack, self.stream = from_dlpack, _DEFAULT_STREAM
        try:
            from_dlpack(_Export())
        except _AskedFor as asked:
            self.stream = asked.args[0] or _DEFAULT_STREAM

    def borrow(self, name: str, value: Any) -> DeviceTensor:
        """Takes a library's tensor without a copy. Later work on the stream may read it."""
        try:
            capsule = value.__dlpack__(stream=self.stream)
        except (BufferError, RuntimeError) as error:
            raise UsageError(f"Input {name!r} cannot be shared through DLPack: {error}") from None
        x = _described_by(capsule)
        if (x.device_type, x.device_id) != _FIRST_GPU:
            where = f"GPU {x.device_id}" if x.device_type == _FIRST_GPU[0] else "no CUDA device"
            raise UsageError(
                f"Input {name!r} is on {where}. Move it to GPU 0, or pass a NumPy array."
            )
        shape, step = tuple(x.shape[: x.rank]), 1
        for axis in reversed(range(x.rank)) if x.strides and all(shape) else ():
            if shape[axis] > 1 and x.strides[axis] != step:
                raise UsageError(f"Input {name!r} is not contiguous. Pass a contiguous copy.")
            step *= shape[axis]
        dtype = "bool" if x.code == _BOOL else f"{_KINDS.get(x.code, 'a type of bits ')}{x.bits}"
        return DeviceTensor((x.data or 0) + x.byte_offset, shape, dtype, capsule)

    def hand_over(self, tensor: DeviceTensor) -> Any:
        """Wraps a tensor in the library's type. The work that fills it must be queued already."""
        return self._from_dlpack(_Export(tensor))


def caller_of(values: Iterable[Any]) -> Caller | None:
    """Returns the library of the first CUDA tensor among the values, or None."""
    for value in values:
        if is_foreign(value) and value.__dlpack_device__()[0] == _FIRST_GPU[0]:
            return Caller(_importer_of(value))
    return None


def is_foreign(value: Any) -> bool:
    return not isinstance(value, np.ndarray) and hasattr(value, "__dlpack_device__")


def _importer_of(value: Any) -> Callable[[Any], Any]:
    packages = (sys.modules.get(kind.__module__.partition(".")[0]) for kind in type(value).__mro__)
    libraries = [value.__array_namespace__()] if hasattr(value, "__array_namespace__") else packages
    for library in libraries:
        if importer := getattr(library, "from_dlpack", None):
            return importer  # type: ignore[no-any-return]
    raise UsageError(
        f"The library of {type(value).__name__} has no from_dlpack to make the outputs with. Pass "
        "tensors of PyTorch, CuPy or JAX, or NumPy arrays."
    )
