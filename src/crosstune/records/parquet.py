"""Records as Parquet, the format for exchanging them. Both directions stream."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from crosstune.errors import UsageError
from crosstune.kernel.types import Kernel
from crosstune.records import codec
from crosstune.records.types import Candidate, Device, Primitive, Record, Status

VERSION = 1

_VERSION_KEY = b"crosstune.records"
_GROUP_ROWS = 2048
_PRIMITIVE = pa.struct(
    {"kind": pa.string(), "numbers": pa.list_(pa.int64()), "names": pa.list_(pa.string())}
)
_SCHEMA = pa.schema(
    {
        "device": pa.string(),
        "kernel": pa.string(),
        "sketch": pa.string(),
        "sketch_version": pa.int64(),
        "decisions": pa.map_(pa.string(), pa.int64()),
        "primitives": pa.list_(_PRIMITIVE),
        "derived": pa.map_(pa.string(), pa.float64()),
        "status": pa.string(),
        "times_s": pa.list_(pa.float64()),
        "reference_s": pa.float64(),
        "detail": pa.string(),
        "versions": pa.map_(pa.string(), pa.string()),
    },
    {_VERSION_KEY: str(VERSION)},
)


def write(file: IO[bytes], records: Iterable[Record]) -> int:
    """Returns how many there were."""
    rows, count = map(_row, records), 0
    with pq.ParquetWriter(
        file,
        _SCHEMA,
        compression="zstd",
        compression_level=9,
        use_dictionary=False,  # Most bytes are floats, which compress better without one.
        write_page_checksum=True,
    ) as writer:
        while group := list(itertools.islice(rows, _GROUP_ROWS)):
            writer.write_table(pa.Table.from_pylist(group, _SCHEMA))
            count += len(group)
    return count


def _row(record: Record) -> dict[str, Any]:
    return {
        "device": json.dumps(codec.encode_device(record.device)),
        "kernel": json.dumps(codec.encode_kernel(record.kernel)),
        "sketch": record.candidate.sketch,
        "sketch_version": record.candidate.version,
        "decisions": record.candidate.decisions,
        "primitives": record.features.primitives,
        "derived": list(codec.stored_quantities(record.features).items()),
        "status": record.status.value,
        "times_s": record.times_s,
        "reference_s": record.reference_s,
        "detail": record.detail,
        "versions": list(record.versions.items()),
    }


def is_ours(path: Path) -> bool:
    """Raises UsageError for Parquet that is cut off, or is ours but newer."""
    with path.open("rb") as file:
        if file.read(4) != b"PAR1":
            return False
        try:
            version = int((pq.read_schema(file).metadata or {}).get(_VERSION_KEY, 0))
        except (pa.ArrowException, OSError, ValueError) as error:
            raise _damaged(path, error) from None
    if version > VERSION:
        raise UsageError(
            f"{path}: it is in format {version}, and this crosstune reads up to {VERSION}. "
            "Upgrade crosstune."
        )
    return version > 0


def read(path: Path) -> Iterator[Record]:
    try:
        with path.open("rb") as file:
            table = pq.ParquetFile(file, page_checksum_verification=True)
            # The checksums cover neither the pages' headers nor the footer.
            if not table.schema_arrow.equals(_SCHEMA):
                raise ValueError("its columns are not those of records")
            count = 0
            for group in range(table.num_row_groups):
                for batch in table.iter_batches(_GROUP_ROWS, [group], use_threads=False):
                    count += len(batch)
                    yield from map(_record, batch.to_pylist())
            if count != table.metadata.num_rows:
                raise ValueError(f"{count} of its {table.metadata.num_rows} records can be read")
    except (pa.ArrowException, OSError, KeyError, TypeError, ValueError) as error:
        raise _damaged(path, error) from None


def _damaged(path: Path, error: Exception) -> UsageError:
    reason = " ".join(str(error).split())[:120]
    return UsageError(f"{path}: this Parquet file is damaged ({reason}). Copy or export it again.")


@functools.lru_cache(maxsize=1 << 10)
def _subject(kernel: str, device: str) -> tuple[Kernel, Device]:
    return codec.decode_kernel(json.loads(kernel)), codec.decode_device(json.loads(device))


def _record(row: dict[str, Any]) -> Record:
    primitives = tuple(
        Primitive(p["kind"], tuple(p["numbers"]), tuple(p["names"])) for p in row["primitives"]
    )
    status, times_s = Status(row["status"]), tuple(row["times_s"])
    if status is Status.OK and not (times_s and all(time_s > 0 for time_s in times_s)):
        raise ValueError("a valid record has no timing")
    candidate = Candidate(row["sketch"], row["sketch_version"], tuple(row["decisions"]))
    kernel, device = _subject(row["kernel"], row["device"])
    return Record(
        codec.stored_features(kernel, device, candidate, primitives, dict(row["derived"])),
        status,
        times_s,
        row["reference_s"],
        row["detail"],
        dict(row["versions"]),
    )
