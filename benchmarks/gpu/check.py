"""Checks and times crosstune on this machine's GPU, beside PyTorch.

It writes summary.json and records.log.gz, anew after each part. The most valuable parts come first.
"""

import argparse
import json
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

from benchmarks.gpu import candidates, cpu_threads, interfaces, networks, products
from crosstune.compiler.backends import BACKENDS
from crosstune.errors import CrosstuneError
from crosstune.kernel.labels import kernel_label
from crosstune.measure.host import host_device
from crosstune.records.logs import results
from crosstune.records.store import Store
from crosstune.records.types import Status

VERSION = 2
# Each takes the folder and its seconds, and yields named rows. One with a "fault" fails the check.
PARTS = {
    "awkward": (candidates.awkward, 40),
    "networks": (networks.rows, 160),
    "products": (products.rows, 80),
    "interfaces": (interfaces.rows, 0),
    "practice": (candidates.practice, 200),
    "threads": (cpu_threads.rows, 90),
}


def faults(summary: dict) -> list[str]:
    rows = (row for part in PARTS for row in summary.get(part, {}).items())
    return [*summary["failures"], *(f"{name}: {x['fault']}" for name, x in rows if x.get("fault"))]


def _save(summary: dict, out: Path) -> None:
    with Store() as store:
        records = list(store.all_records())
    summary["trials"] = len(records)
    summary["failures"] = [
        f"{kernel_label(r.kernel)} {dict(r.candidate.decisions)}: {r.status} {r.detail}"
        for r in records
        if r.status is not Status.OK
    ][:20]
    with (out / "records.log.gz").open("wb") as file:
        results.write(file, records)
    (out / "summary.json").write_text(json.dumps(summary, indent=1) + "\n")


def run(folder: Path, out: Path, parts: dict[str, float]) -> dict:
    """It uses the store in CROSSTUNE_HOME. A part that fails does not stop the others."""
    summary = {"version": VERSION, "gpu": host_device("cuda").name, **BACKENDS["gpu"].versions()}
    out.mkdir(parents=True, exist_ok=True)
    for part, seconds in parts.items():
        start, summary[part] = time.monotonic(), {}
        try:
            for name, row in PARTS[part][0](folder, seconds):
                summary[part][name] = row
                print(f"{time.monotonic() - start:.0f} s", part, name, json.dumps(row), flush=True)
                (out / "summary.json").write_text(json.dumps(summary, indent=1) + "\n")
        except Exception as error:
            traceback.print_exc()
            summary[part][part] = {"fault": repr(error)}
        finally:
            _save(summary, out)
    return summary


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder to write to")
    parser.add_argument(
        "parts", nargs="*", metavar="PART[=SECONDS]", help=f"of {', '.join(PARTS)}; by default all"
    )
    arguments = parser.parse_args()
    asked = [text.partition("=") for text in arguments.parts or PARTS]
    if unknown := [name for name, _, _ in asked if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}")
    parts = {name: float(seconds or PARTS[name][1]) for name, _, seconds in asked}
    with tempfile.TemporaryDirectory() as home:
        os.environ |= {"CROSSTUNE_HOME": home, "PYTHONPATH": str(folder)}
        try:
            summary = run(folder, arguments.out.resolve(), parts)
        except CrosstuneError as error:
            sys.exit(str(error))
    sys.exit("\n".join(faults(summary)) or 0)
