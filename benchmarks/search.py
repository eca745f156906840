"""Measures the search itself: its rate, and what it and the fusions are worth."""

import argparse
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
from crosstune.graph import fusion, lowering
from crosstune.learn.models.mamba import mamba
from crosstune.measure.compare import compare
from crosstune.measure.host import host_device
from crosstune.records.store import Store
from crosstune.search.tuner import Tuner
from crosstune.sites.runner import LiveRunner

CASE = CASES["resnet18"]
STOCK_TRIALS = 256
TRIALS = 300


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


def _searched(case: Case, trials: int):
    """A call of the model that this search ends on. There is no final tournament."""
    source, device = open_model(case.model, case.shapes), host_device(threads=case.threads)
    network, inputs = import_network(source), sample_inputs(source, 0)
    with (
        tempfile.TemporaryDirectory() as folder,
        Store(Path(folder, "records.sqlite")) as store,
        LiveRunner(device) as runner,
    ):
        tuner = Tuner(network.kernels, device, runner, store, most_trials=trials)
        tuner.start(lambda: False)
        tuner.search(mamba(), time.monotonic() + 3600, lambda: False)
        winners = {kernel: task.leader() for kernel, task in tuner.tasks.items()}
        with Path(folder, "model.ct").open("wb") as file:
            variant = Variant(source, network, inputs)
            write_artifact(file, [variant], device, winners, runner.objects(winners))
        return partial(crosstune.load(file.name).run, None, inputs)


def two_anchor_fusion() -> dict:
    """The whole model's gain from the `expand` and `attention` kernels."""
    gains = {}
    for name in ("mobilenetv2", "minilm"):
        search = partial(_searched, CASES[name], TRIALS)
        fused = search()
        with (
            mock.patch.object(fusion, "_first_stage", return_value=None),
            mock.patch.object(lowering, "find_attention", lambda graph: graph),
        ):
            apart = search()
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


PARTS = {part.__name__: part for part in (timing_rate, two_anchor_fusion, tuning_gain)}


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
