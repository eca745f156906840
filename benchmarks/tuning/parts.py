"""The file of results. Each part names the CPU and the knowledge base that it was measured with."""

import json

from benchmarks import results
from crosstune.files import replacing

VERSION = 1
RESULTS = results.FOLDER / "tuning.json"


def read() -> dict:
    return json.loads(RESULTS.read_text())["parts"] if RESULTS.exists() else {}


def update(name: str, part: dict) -> None:
    rounded = json.loads(json.dumps(part), parse_float=lambda text: float(f"{float(text):.5g}"))
    parts = read() | {name: rounded}
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(part)}" for name, part in parts.items())
    with replacing(RESULTS) as file:
        file.write(f'{{"version": {VERSION}, "parts": {{\n{lines}\n}}}}\n'.encode())
