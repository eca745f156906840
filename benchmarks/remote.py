"""Tunes here and through each given address, and times the results beside each other.

    python -m benchmarks.remote ssh://localhost ray://localhost:10001

The addresses have to lead back to this machine, so that only the transport differs.
"""

import json
import sys
from functools import partial

import crosstune
from benchmarks import latency, pages, results
from benchmarks.cases import CASES
from crosstune.check.inputs import sample_inputs
from crosstune.frontend.source import open_model
from crosstune.measure.compare import compare

PAGE, RESULTS = pages.DOCS / "hardware.md", results.FOLDER / "remote.json"

_NETWORKS, _BUDGET = ("resnet18", "bert-tiny"), "1m"


def measure(name: str, addresses: list[str]) -> dict:
    case, artifact, runs, calls = CASES[name], results.WORK / "remote.ct", {}, {}
    inputs = sample_inputs(open_model(case.model, case.shapes), 0)
    for address in ("local", *addresses):
        scheme = address.partition(":")[0]
        runs[scheme] = latency.tune(case, case.model, artifact, _BUDGET, "--on", address)
        calls[scheme] = partial(crosstune.load(artifact).run, None, inputs)
    comparison = compare(calls, 2 * latency.ROUNDS)
    return {on: run | {"speed": comparison.speedup(on, "local")} for on, run in runs.items()}


def page_text() -> str:
    stored = json.loads(RESULTS.read_text())
    rows = [
        [name, f"`{on}`", f"{run['trials']}", f"{run['wall_s']:.0f} s", f"{run['speed']:.0%}"]
        for name, runs in stored["cases"].items()
        for on, run in runs.items()
    ]
    header = [f"On {stored['cpu']}", "Through", "Trials", "Took", "Speed, of the local result's"]
    return pages.filled(PAGE, {"remote": pages.table(header, rows, 2)})


if __name__ == "__main__":
    for name in results.to_run(RESULTS, list(_NETWORKS), _NETWORKS) if sys.argv[1:] else ():
        results.update(RESULTS, name, measure(name, sys.argv[1:]))
    PAGE.write_text(page_text())
