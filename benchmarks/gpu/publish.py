"""Keeps what `check.py` wrote, and writes the tables in docs/gpu.md.

    python -m benchmarks.gpu.publish [OUT...]

Only the records of the corpus's own kernels join the corpus.
"""

import json
import sys
from pathlib import Path

from benchmarks import pages, results
from benchmarks.corpus import files
from crosstune.records import parquet
from crosstune.records.logs.reader import read_log
from crosstune.records.types import Device, Record

VERSION = 1
PAGE = pages.DOCS / "gpu.md"
RESULTS = results.FOLDER / "gpu.json"


def read() -> dict:
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {"version": VERSION}


def update(**parts: dict) -> None:
    RESULTS.write_text(json.dumps(read() | parts, indent=1) + "\n")


def _products(check: dict) -> str:
    rows = [
        [name, f"{x['trials']}", f"{x['latency_s'] * 1e6:.1f}", f"{x['speedup']['cublas']:.2f}x"]
        for name, x in check["rows"].items()
    ]
    header = [f"Product on {check['gpu']}", "Trials", "Latency, µs", "Speed over cuBLAS"]
    return pages.table(header, rows)


def _networks(check: dict) -> str:
    rows = [
        [
            *(name, f"{x['trials']}", f"{x['tuning_s']:.0f} s", f"{x['latency_s'] * 1e3:.3f}"),
            *(f"{x['speedup'][peer]:.1f}x" for peer in ("eager", "graph")),
        ]
        for name, x in check["rows"].items()
    ]
    header = [f"Model on {check['gpu']}", "Trials", "Tuning time", "Latency, ms"]
    header += [f"Speed over eager PyTorch {check['torch']}", "Speed over PyTorch's CUDA graph"]
    return pages.table(header, rows)


def _ranking(part: dict) -> str:
    rows = [[name, *(f"{x:.3f}" for x in row)] for name, row in part["models"].items()]
    header = [f"What ranks the {part['kernels']} kernels", "Top-1 score", "Pairwise accuracy"]
    return pages.table(header, rows)


def page_text() -> str:
    parts, tables = read(), {"products": _products, "networks": _networks, "ranking": _ranking}
    return pages.filled(PAGE, {name: make(parts[name]) for name, make in tables.items()})


def keep(out: Path) -> None:
    from benchmarks.corpus.networks import practice_kernels

    entries = list(read_log(out / "records.log.gz", Device("")))
    if not entries or not all(isinstance(entry, Record) for entry in entries):
        sys.exit(f"{out} has no whole records.log.gz.")
    device = entries[0].device
    practice, path = (
        set(practice_kernels(device)),
        files.path_for(device.name, files.FOLDERS["gpu"]),
    )
    kept = list(parquet.read(path)) if path.exists() else []
    seen = {(record.candidate, record.times_s) for record in kept}
    new = [x for x in entries if x.kernel in practice and (x.candidate, x.times_s) not in seen]
    files.write(path, [*kept, *new])
    summary = json.loads((out / "summary.json").read_text())
    about = {name: summary[name] for name in ("gpu", "cuda", "torch")}
    for part in ("products", "networks"):
        if summary["torch"] and summary["searched"] and part in summary:
            update(**{part: about | {"rows": summary[part]}})


if __name__ == "__main__":
    for out in sys.argv[1:]:
        keep(Path(out))
    PAGE.write_text(page_text())
