"""Keeps a whole run's outcomes, and writes them into docs/operators.md."""

import json
import re
import textwrap
from collections import Counter
from collections.abc import Iterable

from benchmarks import pages, results

PAGE, RESULTS = pages.DOCS / "operators.md", results.FOLDER / "conformance.json"

_OUTCOMES = ("passed", "near", "refused", "inherited", "wrong", "crashed")
_GROUPS = {
    "peer": "All that ONNX Runtime passes, of every type",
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


def store(version: str, rows: Iterable[tuple]) -> None:
    """Each row has a case's name, its operator, whether it counts, and its verdict."""
    totals, operators, unpassed = {group: Counter() for group in _GROUPS}, Counter(), {}
    for name, operator, counts, (outcome, message, is_native, peer) in rows:
        group = "older" if "@" in name else "counted" if counts else "others"
        for own in (group, *["peer"] * (peer and group != "older")):
            totals[own].update([outcome, *["native"] * (outcome == "passed" and is_native)])
        operators[operator] += group == "counted"
        if counts and not (outcome == "passed" and is_native):
            cause = _cause(message) if outcome == "refused" else outcome
            cause = "handed over" if cause in ("passed", "inherited") else cause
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
            *(f"{own[x] / (sum(own.values()) - own['native']):.1%}" for x in ("passed", "native")),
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
    header = [f"Cases of ONNX {stored['onnx']}", *map(str.title, _OUTCOMES)]
    header += ["Share passed", "Share passed natively"]
    tables = {
        "totals": pages.table(header, totals),
        "whole": textwrap.fill(", ".join(whole) + ".", 120),
        "partly": pages.table(["Operator", "What becomes of the others", "Native"], rows, 2),
    }
    return pages.filled(PAGE, tables)
