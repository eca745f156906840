"""Writes the tuning benchmark's tables and plots into docs/tuning.md."""

import statistics
from collections.abc import Mapping, Sequence

from benchmarks import pages
from benchmarks.pages import table
from benchmarks.tuning.curves import Curve, Point, arrival, latency_at, speedup
from benchmarks.tuning.parts import read

PAGE = pages.DOCS / "tuning.md"

_BASELINES = {"models-": "tenset-mlp", "stock-": "metaschedule-xgb", "ablation": "crosstune"}


def _curves(part: dict) -> dict[str, Curve]:
    return {name: [Point(*point) for point in curve] for name, curve in part["curves"].items()}


def _first_run(part: dict) -> str:
    cases = part["cases"]
    rows = [[name, f"{x['wall_s']:.0f} s", f"{x['speedup']:.2f}x"] for name, x in cases.items()]
    mean = statistics.geometric_mean(case["speedup"] for case in cases.values())
    rows.append(["Geometric mean", "", f"**{mean:.2f}x**"])
    return table([f"On {part['cpu']}", "Took", "Over the faster peer"], rows)


def _budgets(parts: Mapping[str, dict]) -> str:
    rows = [
        [name, part["cpu"], *(f"{run['speed']:.0%}" for run in list(part["runs"].values())[:-1])]
        for name, part in parts.items()
    ]
    return table(["Speed, of a ten-minute run's", "CPU", "`--trials 0`", "`--budget 1m`"], rows, 2)


def _ranking(part: dict) -> str:
    rows = [[f"`{name}`", *(f"{x:.3f}" for x in row)] for name, row in part["models"].items()]
    header = ["Top-1", "Top-5", "Pairwise", "Top-1 by network", "Top-5 by network"]
    return table([f"{part['kernels']} kernels on {part['platform']}", *header], rows)


def _race(name: str, part: dict, baseline: str) -> str:
    curves, rows = _curves(part), []
    end = curves[baseline][-1]
    for arm, curve in curves.items():
        there, sooner = arrival(curve, end.latency_s), speedup(curve, curves[baseline])
        cells = ["never", "", ""]
        if there and sooner:
            cells = [
                f"{there.seconds:,.0f} s, {there.trials:,} trials",
                *(f"{x:,.1f}x" for x in (sooner.seconds, sooner.trials)),
            ]
        latencies = (latency_at(curve, end.seconds * share) for share in (0.1, 1))
        cells += [f"{end.latency_s / x:.2f}x" if x else "" for x in latencies]
        rows.append([f"`{arm}`", f"{curve[-1].latency_s * 1e3:.2f}", *cells])
    header = ["Last ms", f"Reaches `{baseline}`'s", "Sooner", "In trials"]
    return table(
        [f"{name} on {part['cpu']}", *header, "Speed at a tenth of its time", "At all"], rows
    )


def _replayed(curves: Mapping[str, Sequence], baseline: Mapping[str, Sequence]) -> list[str]:
    """Over all networks and seeds: the first and last latency, and the speed-up in trials."""
    runs = [
        ([Point(*p) for p in ours], [Point(*p) for p in theirs])
        for name in curves
        for ours, theirs in zip(curves[name], baseline[name], strict=True)
    ]
    arrived = [sooner.trials for pair in runs if (sooner := speedup(*pair))]
    ends = (statistics.geometric_mean(run[at].latency_s for run, _ in runs) for at in (0, -1))
    sooner = f"{statistics.geometric_mean(arrived):.1f}x" if arrived else ""
    return [*(f"{x:.3f}" for x in ends), f"{len(arrived)} of {len(runs)}", sooner]


def _replay_header(baseline: str) -> list[str]:
    return ["First latency", "Last", f"Runs that reach `{baseline}`'s", "Those, in trials"]


def _replay(part: dict) -> str:
    curves = part["curves"]
    rows = [[f"`{name}`", *_replayed(own, curves["tenset-mlp"])] for name, own in curves.items()]
    return table([part["platform"], *_replay_header("tenset-mlp")], rows)


def _new_platform(part: dict) -> str:
    models, rows = part["models"], []
    for name, own in models.items():
        losses = (
            a - b for a, b in zip(models["unadapted"]["earlier"], own["earlier"], strict=True)
        )
        measures = [f"{x:.3f}" for x in (*own["accuracy"], max(losses))]
        rows.append(
            [f"`{name}`", *measures, *_replayed(own["curves"], models["scratch"]["curves"])]
        )
    where = "on other silicon" if part["other_silicon"] else "on the same silicon as the others"
    header = ["Top-1", "Top-5", "Pairwise", "Worst earlier loss", *_replay_header("scratch")]
    return table([f"{part['platform']}, {where}", *header], rows)


def _review(part: dict) -> str:
    both = (part["unreviewed"], part["models"]["unadapted"]["earlier"])
    return table(
        ["Pairwise", "After the chain of CKD", "After the closing pass"],
        [[f"Mean of {len(both[0])} platforms", *(f"{statistics.mean(x):.3f}" for x in both)]],
    )


def _family(parts: Mapping[str, dict], prefix: str) -> dict[str, dict]:
    members = {name: part for name, part in parts.items() if name.startswith(prefix)}
    return {name.removeprefix(prefix) or "resnet18": part for name, part in members.items()}


def tables(parts: Mapping[str, dict]) -> dict[str, str]:
    singles = {
        "first-run": _first_run,
        "ranking": _ranking,
        "shipped": _ranking,
        "replay": _replay,
        "new-platform": _new_platform,
    }
    found = {name: make(parts[name]) if name in parts else "" for name, make in singles.items()}
    found["review"] = _review(parts["new-platform"]) if "new-platform" in parts else ""
    found["budgets"] = _budgets(runs) if (runs := _family(parts, "budgets-")) else ""
    for prefix, baseline in _BASELINES.items():
        races = [_race(name, part, baseline) for name, part in _family(parts, prefix).items()]
        plot = f"![Latency against time and trials](tuning-{prefix.rstrip('-')}.svg)"
        found[prefix.rstrip("-")] = "\n\n".join([*races, plot]) if races else ""
    return {name: text or "Not measured." for name, text in found.items()}


def page_text() -> str:
    return pages.filled(PAGE, tables(read()))


def draw(parts: Mapping[str, dict]) -> None:
    for prefix in _BASELINES:
        if not (family := _family(parts, prefix)):
            continue
        figure = pages.new_figure(8.5, 0.4 + 2.6 * len(family))
        grid = figure.subplots(len(family), 2, sharey="row", squeeze=False)
        for (name, part), (by_clock, by_trials) in zip(family.items(), grid, strict=True):
            for (arm, curve), colour in zip(_curves(part).items(), pages.COLOURS, strict=False):
                trials, seconds, latencies_s = zip(*curve, strict=True)
                latencies_ms = [1e3 * latency_s for latency_s in latencies_s]
                for axes, along in ((by_clock, seconds), (by_trials, trials)):
                    axes.step(along, latencies_ms, ".-", where="post", color=colour, label=arm)
            by_clock.set(xscale="log", xlabel="Seconds", ylabel=f"{name}, ms")
            by_trials.set_xscale("symlog", linthresh=10)
            by_trials.set(xlabel="Trials", xlim=(0, None))
        labels = grid[0][0].get_legend_handles_labels()
        figure.legend(*labels, loc="outside upper center", ncols=5, frameon=False)
        pages.save(figure, f"tuning-{prefix.rstrip('-')}.svg")


if __name__ == "__main__":
    PAGE.write_text(page_text())
    draw(read())
