"""Reads an ONNX file's graph and leaves its weights on disk.

Protobuf can only parse a whole file, which takes twice its size in memory. So the file's fields
are walked here first, and each large initializer's bytes are replaced by a reference to where they
lie in that same file. Afterwards inline weights look like external data, and load one at a time.
"""

import mmap
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from crosstune.errors import ModelError
from crosstune.frontend.functions import inlined
from crosstune.frontend.walks import nested_nodes, sort_nodes

# Field numbers in onnx.proto: ModelProto.graph, GraphProto.initializer, TensorProto.raw_data.
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
INLINE_BYTES = 1024
_LFS_HEADER = b"version https://git-lfs"
# Writers emit fields in order, so a model begins with the tag of `ir_version`.
_FIRST_BYTE = b"\x08"
_EXPORT = "Pass an .onnx file, such as one that torch.onnx.export writes."


def read_skeleton(path: Path, label: str) -> onnx.ModelProto:
    """The model in one graph, with large weights as external data. Errors start with `label`."""
    try:
        if path.is_dir():
            found = min(path.glob("*.onnx"), default=None)
            example = f", such as {found}" if found else ""
            raise ModelError(f"{label}: this is a directory. Pass the .onnx file itself{example}.")
        if path.exists() and not path.is_file():
            raise ModelError(f"{label}: this is not a regular file. Save the model to one first.")
        with path.open("rb") as file:
            head = file.read(len(_LFS_HEADER))
            _check_head(head, label)
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                model = _parse_model(data, path.name)
    except (FileNotFoundError, NotADirectoryError):
        raise ModelError(
            f"{label}: no such file. Pass the path of an ONNX file, hf:OWNER/NAME or zoo:NAME."
        ) from None
    except OSError as error:
        raise ModelError(
            f"{label}: the file cannot be read ({error.strerror}). Check its path and permissions."
        ) from None
    except DecodeError:
        model = onnx.ModelProto()
    if model.graph.output and model.opset_import:
        sort_nodes(model.graph)
        return _with_all_opsets(inlined(model, label))
    if head.startswith(_FIRST_BYTE):
        raise ModelError(
            f"{label}: the ONNX file is truncated or damaged. Download or export it again."
        )
    raise ModelError(f"{label}: this is not an ONNX model. {_EXPORT}")


def _with_all_opsets(model: onnx.ModelProto) -> onnx.ModelProto:
    """Declares the domains that a file leaves out, which only ONNX Runtime lets pass."""
    declared = {"", "ai.onnx", *(opset.domain for opset in model.opset_import)}
    for domain in sorted({node.domain for node in nested_nodes(model.graph.node)} - declared):
        # ONNX Runtime then takes its latest version, which is 1 for each of its own domains.
        version = onnx.defs.onnx_ml_opset_version() if domain == onnx.defs.ONNX_ML_DOMAIN else 1
        model.opset_import.add(domain=domain, version=version)
    return model


def is_lfs_pointer(head: bytes) -> bool:
    """Whether a file that begins with `head` stands in for one kept in Git LFS."""
    return head.startswith(_LFS_HEADER)


def _check_head(head: bytes, label: str) -> None:
    if not head:
        raise ModelError(f"{label}: the file is empty. Download or export the model again.")
    if is_lfs_pointer(head):
        raise ModelError(
            f"{label}: this is a Git LFS pointer, not the model. "
            "Run `git lfs pull` in its repository."
        )
    if head.startswith(b"PK\x03\x04"):
        raise ModelError(
            f"{label}: this is not an ONNX model but a zip archive, such as a PyTorch "
            f"checkpoint. {_EXPORT}"
        )


def _parse_model(data: mmap.mmap, file_name: str) -> onnx.ModelProto:
    model = onnx.ModelProto()
    for number, start, payload, end in _fields(data, 0, len(data)):
        if number != _GRAPH:
            model.MergeFromString(data[start:end])
            continue
        for inner, inner_start, inner_payload, inner_end in _fields(data, payload, end):
            if inner == _INITIALIZER:
                tensor = model.graph.initializer.add()
                _parse_tensor(tensor, data, inner_payload, inner_end, file_name)
            else:
                model.graph.MergeFromString(data[inner_start:inner_end])
    return model


def _parse_tensor(
    tensor: onnx.TensorProto, data: mmap.mmap, begin: int, limit: int, file_name: str
) -> None:
    place: dict[str, object] = {}
    for number, start, payload, end in _fields(data, begin, limit):
        if number == _RAW_DATA and end - payload > INLINE_BYTES:
            place = {"location": file_name, "offset": payload, "length": end - payload}
        else:
            tensor.MergeFromString(data[start:end])
    if place and tensor.data_location != onnx.TensorProto.EXTERNAL:
        tensor.data_location = onnx.TensorProto.EXTERNAL
        del tensor.external_data[:]
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))


def _fields(data: mmap.mmap, position: int, limit: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, and the offsets of its tag, its payload and its end."""
    while position < limit:
        tag, payload = _varint(data, position, limit)
        number, wire_type = divmod(tag, 8)
        if wire_type == _VARINT:
            _, end = _varint(data, payload, limit)
        elif wire_type == _DELIMITED:
            length, payload = _varint(data, payload, limit)
            end = payload + length
        elif wire_type in _FIXED_BYTES:
            end = payload + _FIXED_BYTES[wire_type]
        else:
            raise DecodeError(f"wire type {wire_type}")
        if end > limit:
            raise DecodeError("a field runs past the end of its message")
        yield number, position, payload, end
        position = end


def _varint(data: mmap.mmap, position: int, limit: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[position : min(position + 10, limit)]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, position + index + 1
    raise DecodeError("an unfinished integer")
