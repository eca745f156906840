"""Measures the search itself: its rates, and what the cost model and the fusions are worth."""

import argparse
import random
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import crosstune
from benchmarks import latency, results, stock_metaschedule
from benchmarks.cases import CASES, Case
from crosstune.check.inputs import sample_inputs
from crosstune.compiler.assemble import Variant, write_artifact
from crosstune.frontend.importer import import_network
from crosstune.frontend.source import open_model
from crosstune.graph import fusion
from crosstune.learn.models.mamba import mamba
from crosstune.measure.compare import compare
from crosstune.measure.host import host_device
from crosstune.records.store import Store
from crosstune.search import proposals
from crosstune.search.task import Task
from crosstune.search.tuner import Tuner
from crosstune.sites.runner import LiveRunner
from crosstune.space.candidates import Space

CASE = CASES["resnet18"]
STOCK_TRIALS = 256
TRIALS = 300
SEEDS = (0, 1, 2)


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


def scoring_rate() -> dict:
    """Distinct candidates that evolution proposes, featurises and scores per second."""
    network, rng = import_network(open_model(CASE.model)), random.Random(0)
    tasks = [
        Task(Space(kernel, host_device()), 1, []) for kernel in network.kernels if kernel.flops
    ]
    model = mamba()
    with mock.patch.object(model, "score", wraps=model.score) as score:
        start = time.perf_counter()
        for task in tasks * 3:
            proposals.evolve(task, model, 6, rng)
        elapsed_s = time.perf_counter() - start
    return {"per_s": sum(len(call.args[0]) for call in score.call_args_list) / elapsed_s}


def _searched(case: Case, trials: int, model=None, first_choices: bool = False, seed: int = 0):
    """A call of the model that this search ends on. There is no final tournament."""
    source, device = open_model(case.model, case.shapes), host_device(threads=case.threads)
    network, inputs = import_network(source), sample_inputs(source, 0)
    with (
        tempfile.TemporaryDirectory() as folder,
        Store(Path(folder, "records.sqlite")) as store,
        LiveRunner(device) as runner,
    ):
        tuner = Tuner(network.kernels, device, runner, store, most_trials=trials, seed=seed)
        if first_choices:
            tuner.start(lambda: False)
        tuner.search(model, time.monotonic() + 3600, lambda: False)
        winners = {kernel: task.leader() for kernel, task in tuner.tasks.items()}
        with Path(folder, "model.ct").open("wb") as file:
            variant = Variant(source, network, inputs)
            write_artifact(file, [variant], device, winners, runner.objects(winners))
        return partial(crosstune.load(file.name).run, None, inputs)


def guidance() -> dict:
    """Equal trials in one space and loop. `mamba-alone` has no analytical head start."""
    calls = {"estimate-0": _searched(CASE, 0)}
    for seed in SEEDS:
        alone = mamba(seed, use_estimate=False)
        calls[f"random-{seed}"] = _searched(CASE, TRIALS, None, False, seed)
        calls[f"mamba-alone-{seed}"] = _searched(CASE, TRIALS, alone, False, seed)
        calls[f"mamba-{seed}"] = _searched(CASE, TRIALS, mamba(seed), True, seed)
    comparison, arms = compare(calls, latency.ROUNDS), {}
    for name in calls:
        arm, seed = name.rsplit("-", 1)
        entry = arms.setdefault(arm, {"latency_s": [], "speedup": []})
        entry["latency_s"].append(comparison.latency_s(name))
        controls = [seed] if arm != "estimate" else SEEDS
        speedups = (comparison.speedup(name, f"random-{control}") for control in controls)
        entry["speedup"].append(statistics.median(speedups))
    return {"trials": TRIALS, "arms": arms}


def two_anchor_fusion() -> dict:
    """The whole model's gain from the `expand` and `attention` kernels."""
    gains = {}
    for name in ("mobilenetv2", "minilm"):
        search = partial(_searched, CASES[name], TRIALS, first_choices=True)
        fused = search(mamba())
        with mock.patch.object(fusion, "_first_stage", return_value=None):
            apart = search(mamba())
        comparison = compare({"fused": fused, "apart": apart}, latency.ROUNDS)
        gains[name] = comparison.speedup("fused", "apart")
    return gains


def tuning_gain() -> dict:
    """The artifacts that `make bench` left, over what the estimate alone would have built."""
    gains = {}
    for name, case in CASES.items():
        if case.group == "main" and (artifact := results.WORK / f"{name}.ct").exists():
            untuned, tuned = _searched(case, 0), crosstune.load(artifact)
            calls = {"tuned": partial(tuned.run, *untuned.args), "untuned": untuned}
            gains[name] = compare(calls, latency.ROUNDS).speedup("tuned", "untuned")
    return gains


PARTS = {
    part.__name__: part
    for part in (timing_rate, scoring_rate, guidance, two_anchor_fusion, tuning_gain)
}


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
