"""crosstune's own log, for a machine that has no Parquet. Each line is a whole record.

{"crosstune": version, "crc": CRC-32 of the record's JSON, "record": [device, kernel, trial]}
"""

from __future__ import annotations

import gzip
import json
import re
import zlib
from collections.abc import Iterable
from typing import IO, Any

from crosstune.errors import UsageError
from crosstune.records import codec
from crosstune.records.types import Record

VERSION = 1
START = re.compile(r'\{\s*"(crosstune|crc|record)"\s*:')


def _crc(record: Any) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


def write(file: IO[bytes], records: Iterable[Record]) -> None:
    with gzip.open(file, "wt") as text:
        for record in records:
            data = (
                codec.encode_device(record.device),
                codec.encode_kernel(record.kernel),
                codec.encode_trial(record),
            )
            print(json.dumps({"crosstune": VERSION, "crc": _crc(data), "record": data}), file=text)


def parse(row: Any) -> Record:
    if row["crosstune"] > VERSION:
        raise UsageError("it was written by a newer release")
    if _crc(row["record"]) != row["crc"]:
        raise ValueError("it is not as it was written")
    device, kernel, trial = row["record"]
    return codec.decode_trial(trial, codec.decode_kernel(kernel), codec.decode_device(device))
