"""Writes the results' tables and chart into docs/performance.md."""

import statistics
from collections.abc import Mapping

from benchmarks import pages
from benchmarks.cases import CASES
from benchmarks.pages import table
from benchmarks.tuning import parts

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
    blocks = [f"On {latency['cpu']}, beside {peers}, all in float32."]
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
        times = (f"{runtime}, ms" for runtime in ("crosstune", *PEERS.values()))
        header = [title, *times, "Speed over the faster peer", "Quartiles of that ratio"]
        blocks.append(table(header, rows))
    return "\n\n".join(blocks)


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
    header = ["Model", "Budget", "Tuning time", "Trials", "Peak memory while tuning"]
    header += ["Share of the CPU's peak", "Latency between kernels"]
    return table(header, rows)


def _first_run_table(part: dict) -> str:
    cases = part["cases"]
    rows = [[name, f"{x['wall_s']:.0f} s", f"{x['speedup']:.2f}x"] for name, x in cases.items()]
    mean = statistics.geometric_mean(case["speedup"] for case in cases.values())
    rows.append(["Geometric mean", "", f"**{mean:.2f}x**"])
    header = ["Model", "Time to build", "Speed over the faster peer"]
    return f"On {part['cpu']}, in float32.\n\n{table(header, rows)}"


def _budget_table(runs: Mapping[str, dict]) -> str:
    rows = [
        [name, part["cpu"], *(f"{part['runs'][x]['speed']:.0%}" for x in ("0 trials", "1m"))]
        for name, part in runs.items()
    ]
    return table(["Model", "CPU", "Speed with `--trials 0`", "Speed with `--budget 1m`"], rows, 2)


def _tuning_gain_table(search: dict) -> str:
    rows = [[name, f"{gain:.2f}x"] for name, gain in search["cases"]["tuning_gain"].items()]
    header = ["Model", "Speed after the search, over the estimate alone"]
    return f"On {search['cpu']}, in float32.\n\n{table(header, rows)}"


def page_text() -> str:
    """The page with every marked table made anew."""
    latency, search, tuning = pages.stored("latency"), pages.stored("search"), parts.read()
    tables = {"latency": _latency_tables(latency), "cost": _cost_table(latency)}
    if "tuning_gain" in search["cases"]:
        tables["tuning-gain"] = _tuning_gain_table(search)
    if "first-run" in tuning:
        tables["first-run"] = _first_run_table(tuning["first-run"])
    if budgets := pages.by_network(tuning, "budgets"):
        tables["budgets"] = _budget_table(budgets)
    return pages.filled(PAGE, tables)


def draw_chart() -> None:
    latency = pages.stored("latency")
    cases = {name: case for group in GROUPS for name, case in _members(latency, group).items()}
    figure = pages.new_figure(7.5, 1.2 + 0.32 * len(cases))
    axes = figure.subplots()
    for shift, colour, (peer, title) in zip((-0.2, 0.2), pages.COLOURS, PEERS.items(), strict=True):
        positions = [row + shift for row in range(len(cases))]
        speedups = [case["speedup"][peer] for case in cases.values()]
        bars = axes.barh(positions, speedups, 0.38, color=colour, label=f"over {title}")
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(cases)), list(cases))
    axes.set_ylim(len(cases) - 0.4, -0.6)
    axes.set_xlabel(f"crosstune's speed over the peer's, in float32 on {latency['cpu']}")
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    pages.save(figure, "speedup.svg")


if __name__ == "__main__":
    PAGE.write_text(page_text())
    draw_chart()
