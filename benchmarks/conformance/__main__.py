"""Runs the cases that match a pattern, or else those that a cut run has left."""

import argparse
import json
import re
import sys
from collections import Counter

import onnx

from benchmarks import results
from benchmarks.conformance import cases, publish
from benchmarks.conformance.judging import CRASHED, WRONG, Judge, Verdict
from crosstune.runtime.cpu import usable_cores
from crosstune.worker import Worker, share_out

_LOG = results.WORK / "conformance.jsonl"
_LIMIT_S = 300


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", help="a regular expression; . runs all again")
    pattern, every = parser.parse_args().pattern, cases.standard() | cases.older()
    _LOG.parent.mkdir(parents=True, exist_ok=True)
    with _LOG.open("a+") as log:
        log.seek(0)
        done = dict(map(json.loads, log))
        names = [n for n in every if (re.search(pattern, n) if pattern else n not in done)]
        workers = [Worker(Judge) for _ in range(usable_cores())]
        jobs = ((name, (every[name],)) for name in names)
        for name, outcome in share_out(workers, _LIMIT_S, "judge", jobs):
            if isinstance(outcome, Exception):
                outcome = Verdict(CRASHED, repr(outcome), False, every[name].passes_in_onnxruntime)
            done[name] = outcome
            print(json.dumps([name, done[name]]), file=log, flush=True)
    print(dict(Counter(done[name][0] for name in every if name in done)))
    if every.keys() <= done.keys():
        rows = ((x, case.operator, case.counts, Verdict(*done[x])) for x, case in every.items())
        publish.store(onnx.__version__, rows)
        publish.PAGE.write_text(publish.page_text())
    if faults := [name for name in every if name in done and done[name][0] in (WRONG, CRASHED)]:
        sys.exit(f"Wrong or crashed, as {_LOG} tells: {', '.join(faults)}")


if __name__ == "__main__":
    main()
