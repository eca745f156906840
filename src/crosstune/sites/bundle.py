"""A bundle: built candidates and the agent, as one zip file that Python runs."""

from __future__ import annotations

import json
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO

from crosstune.measure.agent import TimerSetup
from crosstune.records import codec
from crosstune.records.types import Choice
from crosstune.sites import payload

VERSION = 1
MOST_BYTES = 30 << 20
PLAN, PROBES = "bundle.json", "probes.so"

_ENTRY_BYTES = 160  # What the zip format spends on a member, at most.


def batch_names(number: int) -> tuple[str, str]:
    """Of its list of candidates, and of their code."""
    return f"batches/{number}.json", f"batches/{number}.so"


def write_bundle(
    file: IO[bytes],
    setup: TimerSetup,
    versions: Mapping[str, str],
    batches: Iterable[tuple[Sequence[Choice], bytes]],
    wheel: tuple[str, bytes] | None,
) -> int:
    """Takes batches until the next would not fit. Returns the number of candidates in it."""
    count = 0
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(Path(__file__).with_name("launcher.py"), "__main__.py")
        for member in payload.agent_files():
            archive.writestr(*member)
        if wheel:
            archive.writestr(*wheel, zipfile.ZIP_STORED)
        archive.writestr(PROBES, setup.probes)
        plan = {
            "version": VERSION,
            "device": codec.encode_device(setup.device),
            "versions": versions,
        }
        archive.writestr(PLAN, json.dumps(plan))
        for number, (programs, library) in enumerate(batches):
            listed = [(codec.encode_kernel(k), codec.encode_candidate(c)) for k, c in programs]
            contents = json.dumps(listed).encode(), library
            size = file.tell() + sum(len(zlib.compress(content)) for content in contents)
            if size + _ENTRY_BYTES * (len(archive.namelist()) + 4) > MOST_BYTES:
                break
            for name, content in zip(batch_names(number), contents, strict=True):
                archive.writestr(name, content)
            count += len(programs)
    return count


def read_batches(archive: zipfile.ZipFile) -> list[list[Choice]]:
    batches: list[list[Choice]] = []
    names = set(archive.namelist())
    while (name := batch_names(len(batches))[0]) in names:
        listed = json.loads(archive.read(name))
        batches.append([(codec.decode_kernel(k), codec.decode_candidate(c)) for k, c in listed])
    return batches
