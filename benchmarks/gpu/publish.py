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


def _error(row: dict) -> str:
    return f"{row['error']:.1e} / {row['peer_error']:.1e}"


def _products(check: dict) -> str:
    rows = [
        [name, f"{x['trials']}", f"{x['latency_s'] * 1e6:.1f}", f"{x['speedup']['cublas']:.2f}x"]
        for name, x in check["rows"].items()
    ]
    header = [f"Product on {check['gpu']}", "Trials", "Latency, µs", "Speed over cuBLAS"]
    return pages.table(header, rows)


def _half_products(check: dict) -> str:
    rows = [
        [
            *(name, f"{x['trials']}", f"{x['latency_s'] * 1e6:.1f}"),
            *(f"{x['speedup']:.2f}x", f"{x['search_gain']:.2f}x", _error(x)),
        ]
        for name, x in check["rows"].items()
    ]
    header = [f"Product on {check['gpu']}", "Trials", "Latency, µs", "Speed over cuBLAS"]
    return pages.table([*header, "Speed over the first choice", "Error, ours / theirs"], rows)


def _half_networks(check: dict) -> str:
    rows = [
        [
            *(name, f"{x['trials']}", f"{x['elapsed_s']:.0f} s", f"{x['latency_s'] * 1e3:.3f}"),
            *(f"{x['speedup']:.2f}x", x["peer"], f"{x['search_gain']:.2f}x", _error(x)),
        ]
        for name, x in check["rows"].items()
    ]
    header = [f"Model on {check['gpu']}", "Trials", "Tuning time", "Latency, ms"]
    header += ["Speed over PyTorch", "Its faster form", "Speed over the first choices"]
    return pages.table([*header, "Error, ours / theirs"], rows)


def _ranking(part: dict) -> str:
    rows = [[name, *(f"{x:.3f}" for x in row)] for name, row in part["models"].items()]
    header = [f"What ranks the {part['kernels']} kernels", "Top-1 score", "Pairwise accuracy"]
    return pages.table(header, rows)


def page_text() -> str:
    tables = {"products": _products, "ranking": _ranking}
    tables |= {"float16 products": _half_products, "float16 networks": _half_networks}
    parts = read()
    return pages.filled(PAGE, {name: tables[name](parts[name]) for name in tables.keys() & parts})


def _add_to_corpus(records: list[Record], folder: Path) -> None:
    path = files.path_for(records[0].device.name, folder)
    kept = list(parquet.read(path)) if path.exists() else []
    seen = {(record.candidate, record.times_s) for record in kept}
    files.write(path, [*kept, *(x for x in records if (x.candidate, x.times_s) not in seen)])


def keep(out: Path) -> None:
    from benchmarks.corpus.kernels import gpu_practice_kernels

    entries = list(read_log(out / "records.log.gz", Device("")))
    if not all(isinstance(entry, Record) for entry in entries):
        sys.exit(f"{out} has no whole records.log.gz.")
    if gpus := [x for x in entries if x.device.kind == "gpu"]:
        practice = set(gpu_practice_kernels(gpus[0].device))
        if own := [x for x in gpus if x.kernel in practice]:
            _add_to_corpus(own, files.FOLDERS["gpu"])
    if cpus := [x for x in entries if x.device.kind == "cpu"]:
        _add_to_corpus(cpus, files.FOLDER)
    summary = json.loads((out / "summary.json").read_text())
    for part in ("products", "networks"):
        if rows := {name: x for name, x in summary.get(part, {}).items() if "fault" not in x}:
            update(**{f"float16 {part}": {"gpu": summary["gpu"], "rows": rows}})


if __name__ == "__main__":
    for out in sys.argv[1:]:
        keep(Path(out))
    PAGE.write_text(page_text())
