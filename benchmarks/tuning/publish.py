"""Writes the tables of the search on CPUs into docs/evaluation.md."""

import statistics
from collections.abc import Iterable, Mapping, Sequence

from benchmarks import pages
from benchmarks.pages import table
from benchmarks.tuning.curves import Curve, Point, arrival, speedup
from benchmarks.tuning.parts import read

PAGE = pages.DOCS / "evaluation.md"


def _curves(part: dict) -> dict[str, Curve]:
    return {name: [Point(*point) for point in curve] for name, curve in part["curves"].items()}


def _ms(point: Point) -> str:
    return f"{point.latency_s * 1e3:.2f}"


def _to_match(curve: Curve, other: Curve, unit: str) -> str:
    """The `trials` or `seconds` that a run took to come near another's final latency."""
    point = arrival(curve, other[-1].latency_s)
    return f"{getattr(point, unit):,.0f}" if point else "never"


def _on(cpus: Iterable[str], text: str) -> str:
    return f"On {' and '.join(dict.fromkeys(cpus))}.\n\n{text}"


def _stock(networks: Mapping[str, dict]) -> str:
    rows = []
    for network, part in networks.items():
        curves = _curves(part)
        points = {
            "crosstune with `--trials 0`": curves["crosstune"][0],
            "MetaSchedule with XGBoost": curves["metaschedule-xgb"][-1],
            "MetaSchedule with `MambaModel`": curves["metaschedule-mamba"][-1],
        }
        rows += [
            [network, tuner, f"{point.trials:,}", f"{point.seconds:,.0f}", _ms(point)]
            for tuner, point in points.items()
        ]
    header = ["Network", "Tuner", "Trials", "Tuning time, s", "Latency, ms"]
    return _on((part["cpu"] for part in networks.values()), table(header, rows, 2))


def _timing_rate(runs: dict, cpu: str) -> str:
    ours, stock = (runs[name]["trials"] / runs[name]["wall_s"] for name in ("crosstune", "stock"))
    return (
        f"Tuning ResNet-18 on {cpu}, crosstune times {ours:.1f} candidates a second "
        f"and MetaSchedule {stock:.1f}, over the whole command."
    )


def _fusion(gains: dict, cpu: str) -> str:
    both = " and ".join(f"{name} {gain:.2f} times as fast" for name, gain in gains.items())
    return f"On {cpu}, they make {both}."


def _ranking(ranking: dict, shipped: dict | None) -> str:
    models = {f"`{name}`": scores for name, scores in ranking["models"].items()}
    if shipped:
        models["The shipped knowledge base"] = shipped["models"]["mamba"]
    rows = [[name, *(f"{x:.3f}" for x in scores[:3])] for name, scores in models.items()]
    header = ["Cost model", "Top-1 score", "Top-5 score", "Pairwise accuracy"]
    return _on([f"{ranking['kernels']} kernels of {ranking['platform']}"], table(header, rows))


def _cost_models(networks: Mapping[str, dict]) -> str:
    rows = []
    for network, part in networks.items():
        curves = _curves(part)
        rows += [
            [
                *(network, f"`{name}`", _ms(curve[-1])),
                f"{curves['random'][-1].latency_s / curve[-1].latency_s:.2f}x",
                _to_match(curve, curves["random"], "trials"),
                _to_match(curve, curves["tenset-mlp"], "seconds"),
            ]
            for name, curve in curves.items()
        ]
    header = ["Network", "Search", "Final latency, ms", "Speed over random search"]
    header += ["Trials to match random search", "Seconds to match `tenset-mlp`"]
    return _on((part["cpu"] for part in networks.values()), table(header, rows, 2))


def _ablation(part: dict) -> str:
    curves = _curves(part)
    rows = [
        [f"`{name}`", _ms(curve[-1]), _to_match(curve, curves["crosstune"], "trials")]
        for name, curve in curves.items()
    ]
    return _on(
        [part["cpu"]], table(["Search", "Final latency, ms", "Trials to match `crosstune`"], rows)
    )


def _replayed(runs: Mapping[str, Sequence]) -> list[Curve]:
    """One curve for each network and seed."""
    return [[Point(*point) for point in run] for name in sorted(runs) for run in runs[name]]


def _fewer_trials(runs: Sequence[Curve], baselines: Sequence[Curve]) -> str:
    """The geometric mean, over the runs that match their baseline at all."""
    ratios = [x.trials for pair in zip(runs, baselines, strict=True) if (x := speedup(*pair))]
    if not ratios:
        return "never"
    some = f", in {len(ratios)} of {len(runs)} runs" if len(ratios) < len(runs) else ""
    return f"{statistics.geometric_mean(ratios):.1f}x{some}"


def _replay(part: dict) -> str:
    searches = {name: _replayed(runs) for name, runs in part["curves"].items()}
    rows = [
        [
            f"`{name}`",
            *(f"{statistics.geometric_mean(x[at].latency_s for x in runs):.3f}" for at in (0, -1)),
            _fewer_trials(runs, searches["random"]),
        ]
        for name, runs in searches.items()
    ]
    header = ["Search", "First latency over the best", "Final latency over the best"]
    return _on([part["platform"]], table([*header, "Saving in trials over random search"], rows))


def _new_platform(part: dict) -> str:
    models, rows = part["models"], []
    before, scratch = models["unadapted"]["earlier"], _replayed(models["scratch"]["curves"])
    for name, model in models.items():
        top1, _, pairwise = model["accuracy"]
        loss = max(a - b for a, b in zip(before, model["earlier"], strict=True))
        saving = _fewer_trials(_replayed(model["curves"]), scratch)
        rows.append([f"`{name}`", *(f"{x:.3f}" for x in (top1, pairwise, loss)), saving])
    header = ["Method", "Top-1 score", "Pairwise accuracy"]
    header += ["Largest loss on an earlier platform", "Saving in trials over `scratch`"]
    others = "other models of CPU" if part["other_silicon"] else "the same model of CPU"
    return (
        f"The new platform is {part['platform']}. The {len(before)} earlier ones are on {others}."
        f"\n\n{table(header, rows)}\n\nThe pass over all records that ends the training raises "
        "mean pairwise accuracy on the earlier platforms from "
        f"{statistics.mean(part['unreviewed']):.3f} to {statistics.mean(before):.3f}."
    )


def tables(parts: Mapping[str, dict], search: dict) -> dict[str, str]:
    cpu, cases = search["cpu"], search["cases"]
    sources = {
        "stock": (_stock, pages.by_network(parts, "stock")),
        "timing-rate": (_timing_rate, cases.get("timing_rate"), cpu),
        "fusion": (_fusion, cases.get("two_anchor_fusion"), cpu),
        "ranking": (_ranking, parts.get("ranking"), parts.get("shipped")),
        "cost-models": (_cost_models, pages.by_network(parts, "models")),
        "ablation": (_ablation, parts.get("ablation")),
        "replay": (_replay, parts.get("replay")),
        "new-platform": (_new_platform, parts.get("new-platform")),
    }
    return {
        name: make(result, *more) if result else "Not measured."
        for name, (make, result, *more) in sources.items()
    }


def page_text() -> str:
    return pages.filled(PAGE, tables(read(), pages.stored("search")))


if __name__ == "__main__":
    PAGE.write_text(page_text())
