"""Keeps a whole run's outcomes, and writes them into docs/operators.md."""

import json
import re
import textwrap
from collections import Counter
from collections.abc import Iterable

from benchmarks import pages, results

PAGE, RESULTS = pages.DOCS / "operators.md", results.FOLDER / "conformance.json"

_OUTCOMES = ("passed", "near", "refused", "wrong", "crashed")
_GROUPS = {
    "counted": "Float32, integers and booleans, with no control flow",
    "older": "Some of those again, in older opsets from 11 on",
    "others": "All others",
}


def _cause(message: str) -> str:
    """A refusal's first sentence, without what is particular to the case."""
    if "differs from that of" in message or "where that of" in message:
        return "the result differs from ONNX Runtime's, or from ONNX's evaluator's"
    message = re.sub(r" \([^()]*(\)|$)", "", message.split(". ")[0])
    return message.rpartition("cannot be imported: ")[2].rstrip(".")


def store(version: str, rows: Iterable[tuple[str, str, bool, str, str]]) -> None:
    """Each row has a case's name, its operator, whether it counts, its outcome and its cause."""
    totals, operators, unpassed = {group: Counter() for group in _GROUPS}, Counter(), {}
    for name, operator, counts, outcome, message in rows:
        group = "older" if "@" in name else "counted" if counts else "others"
        totals[group][outcome] += 1
        operators[operator] += group == "counted"
        if counts and outcome != "passed":
            cause = _cause(message) if outcome == "refused" else outcome
            unpassed.setdefault(operator, {}).setdefault(cause, []).append(name)
    stored = {"onnx": version, "totals": totals, "operators": operators, "unpassed": unpassed}
    RESULTS.write_text(json.dumps({"version": results.VERSION, **stored}, indent=1) + "\n")


def read() -> dict:
    return json.loads(RESULTS.read_text())


def page_text() -> str:
    stored, whole, rows = read(), [], []
    totals = [
        [
            title,
            *(f"{own.get(x, 0):,}" for x in _OUTCOMES),
            f"{own.get('passed', 0) / sum(own.values()):.1%}",
        ]
        for title, own in zip(_GROUPS.values(), stored["totals"].values(), strict=True)
    ]
    for operator, count in sorted(stored["operators"].items()):
        causes = stored["unpassed"].get(operator, {})
        missed = sum("@" not in name for names in causes.values() for name in names)
        if missed:
            rows.append([operator, "; ".join(causes), f"{count - missed} of {count}"])
        elif count:
            whole.append(operator)
    header = [f"Cases of ONNX {stored['onnx']}", *map(str.title, _OUTCOMES), "Share passed"]
    tables = {
        "totals": pages.table(header, totals),
        "whole": textwrap.fill(", ".join(whole) + ".", 120),
        "partly": pages.table(["Operator", "Why the others do not pass", "Passed"], rows, 2),
    }
    return pages.filled(PAGE, tables)
