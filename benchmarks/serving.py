"""Measures a model in a service: throughput, a second process's memory, and the time to start.

With --before, a file that an earlier release made of the same programs is timed beside it too.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import crosstune
from benchmarks import latency, pages, results
from benchmarks.cases import CASES
from crosstune.check.inputs import sample_inputs
from crosstune.commands.info import info
from crosstune.frontend.source import open_model
from crosstune.measure.compare import compare
from crosstune.runtime.without_telemetry import onnxruntime

PAGE = pages.DOCS / "deployment.md"
NETWORKS = "minilm", "resnet50"
CLIENTS, ROUNDS, BURST_S = 4, 9, 0.8
# ONNX Runtime's ways to use two cores: sessions, the threads of each, and callers at a time.
SETTINGS = {
    "one session of two threads, called by one client": (1, 2, 1),
    "one session of two threads": (1, 2, CLIENTS),
    "one session of one thread, called by two clients": (1, 1, 2),
    "one session of one thread": (1, 1, CLIENTS),
    "two sessions of one thread": (2, 1, 2),
}
_STARTING = """
import json, sys, numpy, {0}
def private():
    rows = (line.split() for line in open("/proc/self/smaps_rollup"))
    return sum(1024 * int(row[1]) for row in rows if row[0].startswith("Private_"))
feed, before = dict(numpy.load(sys.argv[2])), private()
model = {1}
model.run(None, feed)
print(flush=True)
print(json.dumps([before, private()]), flush=True)
sys.stdin.read()
"""
_OPENINGS = {
    "crosstune": ("crosstune", "crosstune.load(sys.argv[1], shared=False)"),
    "shared": ("crosstune", "crosstune.load(sys.argv[1], shared=True)"),
    "onnxruntime": ("onnxruntime", "onnxruntime.InferenceSession(sys.argv[1])"),
}


def _rate(call) -> float:
    start, count = time.perf_counter(), 0
    while (elapsed_s := time.perf_counter() - start) < BURST_S:
        call()
        count += 1
    return count / elapsed_s


def _threads_rate(calls: list) -> float:
    with ThreadPoolExecutor(len(calls)) as pool:
        return sum(pool.map(_rate, calls))


def _serve(path: Path, feed: dict, pipe) -> None:
    call = partial(crosstune.load(path, threads=1).run, None, feed)
    while pipe.recv():
        pipe.send(_rate(call))


def _sessions(path: Path, count: int, threads: int) -> list:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return [onnxruntime.InferenceSession(path, options) for _ in range(count)]


def throughput(artifact: Path, model: Path, feed: dict) -> dict[str, list[float]]:
    """Runs a second, round by round."""
    spawning, pipes = multiprocessing.get_context("spawn"), []
    for ours, theirs in (spawning.Pipe() for _ in range(2)):
        spawning.Process(target=_serve, args=(artifact, feed, theirs), daemon=True).start()
        pipes.append(ours)

    def processes() -> float:
        for pipe in pipes:
            pipe.send(True)
        return sum(pipe.recv() for pipe in pipes)

    ours = partial(crosstune.load(artifact, threads=2, streams=2).run, None, feed)
    sides = {"streams": partial(_threads_rate, [ours] * CLIENTS), "processes": processes}
    for name, (count, threads, callers) in SETTINGS.items():
        calls = [partial(x.run, None, feed) for x in _sessions(model, count, threads)]
        sides[name] = partial(_threads_rate, calls * (callers // count))
    rates = {name: [] for name in sides}
    for turn in range(ROUNDS + 1):
        for name in list(sides)[:: -1 if turn % 2 else 1]:
            time.sleep(0.1)
            rates[name].append(sides[name]())
    for pipe in pipes:
        pipe.send(False)
    return {name: own[1:] for name, own in rates.items()}  # The first round only warms up.


def _started(side: str, path: Path, inputs: Path) -> tuple[subprocess.Popen, float, list[int]]:
    """Its seconds to the first result, and its private bytes before loading and after that."""
    command = [sys.executable, "-c", _STARTING.format(*_OPENINGS[side]), path, inputs]
    start, pipe = time.perf_counter(), subprocess.PIPE
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe)
    process.stdout.readline()
    return process, time.perf_counter() - start, json.loads(process.stdout.readline())


def starting(paths: dict[str, Path], inputs: Path) -> tuple[dict, dict]:
    """Each side's seconds, round by round, and its private bytes beside a first process."""
    times_s, memory = {side: [] for side in paths}, {}
    for _ in range(ROUNDS):
        for side, path in paths.items():
            process, seconds, _ = _started(side, path, inputs)
            process.communicate()
            times_s[side].append(seconds)
    for side, path in paths.items():
        both = [_started(side, path, inputs) for _ in range(2)]
        memory[side] = both[1][2]
        for process, _, _ in both:
            process.communicate()
    return times_s, memory


def _paired(ours: list[float], theirs: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


def measure(name: str, budget: str, before: str | None) -> dict:
    case, artifact = CASES[name], results.WORK / f"{name}-serving.ct"
    source = open_model(spec := case.spec(results.WORK), case.shapes)
    row, feed = latency.tune(case, spec, artifact, budget), sample_inputs(source, 1)
    np.savez(inputs := results.WORK / "inputs.npz", **feed)
    models = {str(x): crosstune.load(artifact, shared=x) for x in (False, True)}
    if before:
        models["before"] = crosstune.load(_rebuilt(before, case, spec))
    timed = compare({key: partial(x.run, None, feed) for key, x in models.items()}, 61)
    row["shared_speed"] = timed.speedup("True", "False")
    row["speed_over_before"] = timed.speedup("False", "before") if before else None
    del models

    rates = throughput(artifact, source.path, feed)
    best = min(SETTINGS, key=lambda setting: _paired(rates["streams"], rates[setting]))
    paths = {"crosstune": artifact, "shared": artifact, "onnxruntime": source.path}
    times_s, memory = starting(paths, inputs)
    return row | {
        "runs_per_s": {side: statistics.median(own) for side, own in rates.items()},
        "over_processes": _paired(rates["streams"], rates["processes"]),
        "over_onnxruntime": _paired(rates["streams"], rates[best]),
        "best_setting": best,
        "start_s": {side: statistics.median(own) for side, own in times_s.items()},
        "private_bytes": memory,
        "weight_bytes": info(artifact).weight_bytes,
    }


def _rebuilt(sources: str, case, spec: str) -> Path:
    """By the crosstune in that folder, from the store that the last search left."""
    path = results.WORK / "before.ct"
    environment = os.environ | {"PYTHONPATH": sources, "CROSSTUNE_HOME": str(results.WORK / "home")}
    code = f"import crosstune as c; c.tune({spec!r}, {str(path)!r}, trials=0, shapes={case.shapes})"
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    return path


def page_text() -> str:
    stored = pages.stored("serving")
    cases = [stored["cases"][name] for name in NETWORKS]

    def memory(side: str):
        return lambda x: "{:.0f} MB, of which {:.0f} for the model".format(
            x["private_bytes"][side][1] / 1e6, np.diff(x["private_bytes"][side])[0] / 1e6
        )

    rows = {
        "Runs a second, with `streams=2` and four clients": "{runs_per_s[streams]:.1f}",
        "That, over two processes of one thread": "{over_processes:.2f}x",
        "That, over ONNX Runtime's best setting": "{over_onnxruntime:.2f}x",
        "That setting": "{best_setting}",
        "One caller's speed with `shared=True`, over that without": "{shared_speed:.3f}x",
        "Weights": lambda x: f"{x['weight_bytes'] / 1e6:.0f} MB",
        "A second process's private memory, with `shared=True`": memory("shared"),
        "The same in ONNX Runtime": memory("onnxruntime"),
        "From the start of Python to the first result": "{start_s[crosstune]:.2f} s",
        "The same with `shared=True`": "{start_s[shared]:.2f} s",
        "The same for ONNX Runtime": "{start_s[onnxruntime]:.2f} s",
    }
    lines = [
        [title, *(form(x) if callable(form) else form.format(**x) for x in cases)]
        for title, form in rows.items()
    ]
    where = f"On two cores of {stored['cpu']}, in float32, after `--budget {cases[0]['budget']}`."
    return pages.filled(PAGE, {"serving": f"{where}\n\n{pages.table(['', *NETWORKS], lines)}"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(NETWORKS)}")
    parser.add_argument("--budget", default="1m")
    parser.add_argument("--before", metavar="SRC", help="the src folder of an earlier release")
    arguments, output = parser.parse_args(), results.FOLDER / "serving.json"
    for name in results.to_run(output, arguments.cases, NETWORKS):
        results.update(output, name, row := measure(name, arguments.budget, arguments.before))
        print(name, row, flush=True)
    PAGE.write_text(page_text())


if __name__ == "__main__":
    main()
