"""Where the corpus is kept: one Parquet file for each model of CPU or GPU."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

from crosstune.files import replacing
from crosstune.records import parquet
from crosstune.records.types import Device, Record

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "corpus"
FOLDERS = {"cpu": FOLDER, "gpu": FOLDER / "gpu"}  # By `Device.kind`.
MANY_THREADS = FOLDER / "threads"  # From a GPU's machine. No knowledge base is trained on these.


def path_for(cpu: str, folder: Path = FOLDER) -> Path:
    return folder / f"{re.sub('[^a-z0-9]+', '-', cpu.lower()).strip('-')}.parquet"


def read(folder: Path = FOLDER) -> dict[Device, list[Record]]:
    """Each platform's records, the platform with the most first."""
    platforms: dict[Device, list[Record]] = {}
    for path in sorted(folder.glob("*.parquet")):
        for record in parquet.read(path):
            platforms.setdefault(record.device, []).append(record)
    return dict(sorted(platforms.items(), key=lambda item: -len(item[1])))


def checksum() -> str:
    content = b"".join(path.read_bytes() for path in sorted(FOLDER.glob("*.parquet")))
    return hashlib.sha256(content).hexdigest()[:16]


def write(path: Path, records: Iterable[Record]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        parquet.write(file, records)


def title(device: Device) -> str:
    if device.kind == "gpu":
        return device.name
    names = {"x86-64-v2": "SSE4.2", "x86-64-v3": "AVX2", "x86-64-v4": "AVX-512", "aarch64": "NEON"}
    instructions = names[device.isa]
    return f"{device.name}, {instructions}, {device.threads} thread{'s' * (device.threads > 1)}"
