"""The whole command at short budgets, against the peers and stock MetaSchedule."""

import shutil
from functools import partial

import crosstune
from benchmarks import latency, results, stock_metaschedule
from benchmarks.cases import CASES
from benchmarks.tuning.curves import Point
from crosstune.check.inputs import sample_inputs
from crosstune.frontend.source import open_model
from crosstune.measure.compare import compare
from crosstune.runtime.cpu import processor_name

BUDGETS = {"0 trials": ("5m", "--trials", "0"), "1m": ("1m",)}
# With many fewer, its first round would leave some kernels with no schedule.
STOCK_TRIALS = {"xgb": 3000, "mamba": 1500}


def first_run() -> dict:
    """`--trials 0` beside the peers."""
    found = {}
    for name, case in CASES.items():
        if case.group != "variants":
            spec, artifact = case.spec(results.WORK), results.WORK / "first.ct"
            wall_s = latency.tune(case, spec, artifact, *BUDGETS["0 trials"])["wall_s"]
            speedup = min(latency.measure(case, spec, artifact)["speedup"].values())
            found[name] = {"wall_s": wall_s, "speedup": speedup}
    return {"cases": found}


def _tuned(name: str, budgets: list[str]) -> tuple[dict, dict]:
    """What each run took, and a call of its artifact."""
    case, artifact, runs, calls = CASES[name], results.WORK / "budget.ct", {}, {}
    inputs = sample_inputs(open_model(case.model, case.shapes), 0)
    for budget in budgets:
        runs[budget] = latency.tune(case, case.model, artifact, *BUDGETS[budget])
        calls[budget] = partial(crosstune.load(artifact).run, None, inputs)
    return runs, calls


def stock(name: str) -> dict:
    """MetaSchedule with XGBoost, then with our model in its place, and our shortest runs."""
    source = open_model(CASES[name].model, CASES[name].shapes)
    folder = results.WORK / f"stock-{name}-{STOCK_TRIALS['xgb']} on {processor_name()}"
    for model, trials in STOCK_TRIALS.items():
        stock_metaschedule.search(source.path, trials, model, folder / model)
    runs, calls = _tuned(name, ["0 trials", "1m"])
    points = {b: ("crosstune", run["trials"], run["wall_s"]) for b, run in runs.items()}
    for model in STOCK_TRIALS:
        for made, seconds, call in stock_metaschedule.checkpoints(source, folder / model):
            points[f"{model} {made}"] = f"metaschedule-{model}", made, seconds
            calls[f"{model} {made}"] = call
    comparison, curves = compare(calls, latency.ROUNDS), {}
    for key, (arm, made, seconds) in points.items():
        latency_s = comparison.latency_s("1m") / comparison.speedup(key, "1m")
        curves.setdefault(arm, []).append(Point(made, seconds, latency_s))
    shutil.rmtree(folder)  # It was kept for a run that is cut short.
    return {"curves": curves}
