"""Runs the parts of the study that have no result yet, and gathers the results."""

import argparse
import gc
import json
import multiprocessing
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import results
from benchmarks.study import workloads
from benchmarks.study.bench import Bench
from benchmarks.study.experiments import ALONE, PARTS, Task
from crosstune.files import replacing
from crosstune.learn.training import STEPS
from crosstune.runtime.cpu import processor_name, usable_cores

VERSION = 1
_ROOT = Path(__file__).parents[2]
_bench: Bench  # Workers inherit it by forking, since it takes most of a minute to load.


def _result_path(work: Path, task: Task) -> Path:
    return work / f"{'-'.join(map(str, task))}.json"


def _run(task: Task) -> str:
    start, (part, *arguments) = time.monotonic(), task
    arms = PARTS[part].run(_bench, *arguments)
    took_s = round(time.monotonic() - start, 1)
    with replacing(_result_path(_bench.work, task)) as file:
        file.write(json.dumps({"cpu": processor_name(), "took_s": took_s, "arms": arms}).encode())
    return f"{' '.join(map(str, task))}: {took_s:.0f} s"


def _run_all(tasks: list[Task], jobs: int) -> Iterator[str]:
    """One job needs no fork, which would hang in a process that has used torch's threads."""
    if jobs == 1:
        yield from map(_run, tasks)
        return
    with multiprocessing.get_context("fork").Pool(jobs) as pool:
        yield from pool.imap_unordered(_run, tasks)


def _gather(work: Path, tasks: list[Task]) -> dict:
    found = [json.loads(_result_path(work, task).read_text()) for task in tasks]
    arms: dict[str, dict] = {}
    for result in found:
        for arm, scores in result["arms"].items():
            arms.setdefault(arm, {}).update(scores)
    return {
        "version": VERSION,
        "cpus": sorted({result["cpu"] for result in found}),
        "core_hours": round(sum(result["took_s"] for result in found) / 3600, 2),
        "arms": arms,
    }


def main() -> None:
    global _bench
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--logs", type=Path, default=_ROOT.parent / "shared" / "data" / "roller")
    parser.add_argument("--work", type=Path, default=_ROOT / "build" / "study")
    parser.add_argument("--output", type=Path, default=results.FOLDER / "study.json")
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--jobs", type=int, default=usable_cores())
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")

    def missing(parts) -> list[Task]:
        tasks = ((part, *arguments) for part in parts for arguments in PARTS[part].tasks)
        return [task for task in tasks if not _result_path(options.work, task).exists()]

    options.work.mkdir(parents=True, exist_ok=True)
    if tasks := missing(options.parts or PARTS):
        _bench = Bench(workloads.load(options.logs, options.work), options.work, options.steps)
        gc.freeze()  # Collections would otherwise walk, and so copy, all the records.
        for alone, jobs in ((False, options.jobs), (True, 1)):
            for line in _run_all([t for t in tasks if (t[0] in ALONE) == alone], jobs):
                print(line, flush=True)
    if not missing(PARTS):
        tasks = [(part, *arguments) for part in PARTS for arguments in PARTS[part].tasks]
        with replacing(options.output) as file:
            text = json.dumps(_gather(options.work, tasks), separators=(",", ":"))
            file.write(text.replace('},"', '},\n"').encode() + b"\n")


if __name__ == "__main__":
    main()
