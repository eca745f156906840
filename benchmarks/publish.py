"""Writes the results' tables and chart into docs/performance.md."""

import json
import statistics

from benchmarks import pages, results
from benchmarks.cases import CASES
from benchmarks.pages import table

PAGE = pages.DOCS / "performance.md"
GROUPS = {
    "main": "Batch 1, two threads",
    "variants": "One thread, or batch 8",
    "others": "Other networks",
}
PEERS = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}


def _speedup(case: dict) -> float:
    return min(case["speedup"].values())


def _members(latency: dict, group: str) -> dict:
    cases = latency["cases"]
    return {name: cases[name] for name in CASES if name in cases and CASES[name].group == group}


def _latency_tables(latency: dict) -> str:
    versions = next(iter(latency["cases"].values()))["versions"]
    peers = " and ".join(f"{title} {versions[name]}" for name, title in PEERS.items())
    parts = [f"On {latency['cpu']}, beside {peers}. Times are in milliseconds."]
    for group, title in GROUPS.items():
        if not (members := _members(latency, group)):
            continue
        rows = [
            [
                name,
                *(f"{case['latency_s'][runtime] * 1e3:.2f}" for runtime in ("crosstune", *PEERS)),
                f"**{_speedup(case):.2f}x**",
                "{:.2f} to {:.2f}".format(*case["quartiles"]),
            ]
            for name, case in members.items()
        ]
        mean = statistics.geometric_mean(map(_speedup, members.values()))
        rows.append(["Geometric mean", "", "", "", f"**{mean:.2f}x**", ""])
        header = [title, "crosstune", *PEERS.values(), "Over the faster peer", "Quartiles"]
        parts.append(table(header, rows))
    return "\n\n".join(parts)


def _cost_table(latency: dict) -> str:
    rows = [
        [
            name,
            case["budget"],
            f"{case['wall_s']:.0f} s",
            f"{case['trials']:,}",
            f"{case['peak_bytes'] / 1e9:.1f} GB",
            f"{case['of_peak']:.0%}",
            f"{case['between_kernels']:.1%}",
        ]
        for group in GROUPS
        for name, case in _members(latency, group).items()
    ]
    header = ["Case", "Budget", "Took", "Trials", "Peak memory", "Of roofline", "Between kernels"]
    return table(header, rows)


def _search_tables(search: dict) -> dict[str, str]:
    cases, tables = search["cases"], {}
    if {"timing_rate", "scoring_rate"} <= cases.keys():
        runs = cases["timing_rate"]
        rates = {name: run["trials"] / run["wall_s"] for name, run in runs.items()}
        rows = [
            [
                f"Timed by {title}: {runs[name]['trials']} in {runs[name]['wall_s']:.0f} s",
                f"{rates[name]:.1f}",
            ]
            for name, title in (("crosstune", "crosstune"), ("stock", "stock MetaSchedule"))
        ]
        rows.append(
            ["The first over the second", f"**{rates['crosstune'] / rates['stock']:.1f}x**"]
        )
        rows.append(
            ["Proposed, featurised and scored", f"**{cases['scoring_rate']['per_s']:,.0f}**"]
        )
        tables["rates"] = f"On {search['cpu']}.\n\n" + table(["Candidates", "Per second"], rows)
    if "guidance" in cases:
        titles = {
            "random": "Random candidates",
            "mamba-alone": "Mamba, learning from nothing",
            "mamba": "Mamba, correcting the estimate",
            "estimate": "The estimate alone, with no trials",
        }
        arms = cases["guidance"]["arms"]
        rows = [
            [
                title,
                ", ".join(f"{latency_s * 1e3:.2f}" for latency_s in arms[arm]["latency_s"]),
                ", ".join(f"{speedup:.2f}x" for speedup in arms[arm]["speedup"]),
            ]
            for arm, title in titles.items()
        ]
        header = [f"{cases['guidance']['trials']} trials", "Milliseconds, by seed", "Over random"]
        tables["guidance"] = table(header, rows)
    for part, title in (
        ("two_anchor_fusion", "Fused over apart"),
        ("tuning_gain", "Tuned over not"),
    ):
        if gains := cases.get(part):
            tables[part] = table(["", *gains], [[title, *(f"{x:.2f}x" for x in gains.values())]])
    return tables


def _load(name: str) -> dict:
    return json.loads((results.FOLDER / f"{name}.json").read_text())


def page_text() -> str:
    """The page with every marked table made anew."""
    latency = _load("latency")
    tables = {"latency": _latency_tables(latency), "cost": _cost_table(latency)}
    return pages.filled(PAGE, tables | _search_tables(_load("search")))


def draw_chart() -> None:
    latency = _load("latency")
    cases = {name: case for group in GROUPS for name, case in _members(latency, group).items()}
    figure = pages.new_figure(7.5, 1.2 + 0.32 * len(cases))
    axes = figure.subplots()
    for shift, colour, (peer, title) in zip(
        (-0.2, 0.2), pages.COLOURS[:2], PEERS.items(), strict=True
    ):
        positions = [row + shift for row in range(len(cases))]
        speedups = [case["speedup"][peer] for case in cases.values()]
        bars = axes.barh(positions, speedups, 0.38, color=colour, label=f"over {title}")
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(cases)), list(cases))
    axes.set_ylim(len(cases) - 0.4, -0.6)
    axes.set_xlabel(f"crosstune's speed as a multiple of the peer's, on {latency['cpu']}")
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    pages.save(figure, "speedup.svg")


if __name__ == "__main__":
    PAGE.write_text(page_text())
    draw_chart()
