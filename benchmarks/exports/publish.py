"""Writes the exports' tables into docs/exports.md."""

import json

from benchmarks import pages, results

PAGE, RESULTS = pages.DOCS / "exports.md", results.FOLDER / "exports.json"
GROWTH = results.FOLDER / "growth.json"


def page_text() -> str:
    stored, speeds, depths = json.loads(RESULTS.read_text()), [], []
    growth = json.loads(GROWTH.read_text())
    for row in growth["cases"]["growth"]["rows"]:
        costs = f"{row['seconds']:.1f} s", f"{row['added_bytes'] / 2**20:.0f} MiB"
        depths.append([f"{row['layers']}", f"{row['nodes']:,}", *costs])
    for name, runs in stored["cases"].items():
        times = (f"{runs['dynamo'][key] * 1e3:.1f}" for key in ("latency_s", "peer_s"))
        speeds.append([name, *times, *(f"{run['speedup']:.2f}x" for run in runs.values())])
    header = ["crosstune, ms", "ONNX Runtime, ms", "Speed over ONNX Runtime"]
    header += ["Speed over ONNX Runtime, TorchScript export with no trials"]
    tables = {
        "exports": pages.table([f"Model on {stored['cpu']}", *header], speeds),
        "growth": pages.table(
            [f"Layers, on {growth['cpu']}", "ONNX nodes", "Time to import", "Added memory"],
            depths,
            0,
        ),
    }
    return pages.filled(PAGE, tables)
