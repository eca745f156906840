"""Measures the rate of trials, beside stock MetaSchedule's."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import latency, results, stock_metaschedule
from benchmarks.cases import CASES
from crosstune.frontend.source import open_model

CASE = CASES["resnet18"]
STOCK_TRIALS = 256


def timing_rate() -> dict:
    """Candidates timed per second of the whole command, ours and stock MetaSchedule's."""
    ours = latency.tune(CASE, CASE.model, results.WORK / "rate.ct", "1m")
    with tempfile.TemporaryDirectory() as folder:
        batches = stock_metaschedule.run(
            open_model(CASE.model).path, STOCK_TRIALS, "xgb", Path(folder)
        )
    trials, stock_s = batches[-1]
    return {
        "crosstune": {"trials": ours["trials"], "wall_s": ours["wall_s"]},
        "stock": {"trials": trials, "wall_s": stock_s},
    }


PARTS = {"timing_rate": timing_rate}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--output", type=Path, default=results.FOLDER / "search.json")
    arguments = parser.parse_args()
    for name in results.to_run(arguments.output, arguments.parts, PARTS):
        result = PARTS[name]()
        results.update(arguments.output, name, result)
        print(name, result, flush=True)


if __name__ == "__main__":
    main()
