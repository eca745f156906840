"""Writes the results' tables into docs/precision.md."""

import statistics

from benchmarks import pages
from benchmarks.pages import table
from benchmarks.publish import PEERS

PAGE = pages.DOCS / "precision.md"
_SIDES = {"crosstune": "crosstune", **PEERS}
_QUALITIES = {
    "embedding_error": "Error of the embeddings, {:.3g}",
    "agreement": "Same top class, {:.1%}",
}


def _speedup(case: dict) -> float:
    return min(case["speedup"].values())


def _speed_table(cases: dict, with_size: bool) -> str:
    sides = list(next(iter(cases.values()))["latency_s"])
    rows = [
        [
            name,
            *(f"{case['latency_s'][side] * 1e3:.2f}" for side in sides),
            f"**{_speedup(case):.2f}x**",
            *(f"{case['quality'][side]['error']:.3g}" for side in sides),
            *[f"{case['size']:.2f}x"] * with_size,
        ]
        for name, case in cases.items()
    ]
    header = ["Model", *(f"{_SIDES[side]}, ms" for side in sides)]
    header += ["Speed over the faster peer" if len(sides) > 2 else "Speed over OpenVINO"]
    header += [f"{_SIDES[side]}'s error" for side in sides]
    header += ["Size, over the int8 file's"] * with_size
    if len(cases) > 2:
        mean = statistics.geometric_mean(map(_speedup, cases.values()))
        rows.append(["Geometric mean", *[""] * len(sides), f"**{mean:.2f}x**"])
        rows[-1] += [""] * (len(header) - len(rows[-1]))
    return table(header, rows)


def _quality_table(cases: dict) -> str:
    rows = []
    for name, case in cases.items():
        key = next(key for key in _QUALITIES if key in case["quality"]["crosstune"])
        title, form = _QUALITIES[key].split(", ")
        layers = ", ".join(f"{count} in {precision}" for precision, count in case["layers"].items())
        rows.append([name, layers, title, *(form.format(case["quality"][x][key]) for x in _SIDES)])
    return table(["Model", "crosstune's layers", "Measure", *_SIDES.values()], rows, 3)


def _tables(results: dict) -> dict[str, str]:
    kinds: dict[str, dict] = {}
    for label, case in results["cases"].items():
        kind, name = label.split(":")
        kinds.setdefault(kind, {})[name] = case
    first = next(iter(results["cases"].values()))
    peers = " and ".join(f"{title} {first['versions'][name]}" for name, title in PEERS.items())
    tables = {kind: _speed_table(cases, kind != "bfloat16") for kind, cases in kinds.items()}
    tables["quality"] = _quality_table(kinds["int8"])
    tables["machine"] = (
        f"These are at batch 1, on two threads of {results['cpu']}, after `--budget "
        f"{first['budget']}`, beside {peers}."
    )
    return tables


def _by_name_table(results: dict) -> str:
    rows = []
    for name, sides in results["cases"].items():
        for side, row in sides.items():
            layers = ", ".join(f"{count} in {kind}" for kind, count in row["layers"].items())
            speeds = (f"{x:.2f}x at batch {n}" for n, x in row.get("speed", {}).items())
            rows.append(
                [
                    name + ", with `--calibrate`" * (side == "calibrated"),
                    layers,
                    "unmeasured" if row["reported"] is None else f"{row['reported']:.3f}",
                    f"{row['error']:.3f}",
                    f"{row['agreement']:.1%}" if "agreement" in row else "",
                    ", ".join(speeds) if side == "alone" else "",
                ]
            )
    header = ["Model", "Layers", "Error that `tune` reports", "Error on the test inputs"]
    header += ["Same top class", "Speed over the calibrated one"]
    about = f"On two threads of {results['cpu']}, after `--budget {row['budget']}`."
    return f"{about}\n\n{table(header, rows, 2)}"


def page_text() -> str:
    avx2 = {f"avx2-{name}": x for name, x in _tables(pages.stored("precision-avx2")).items()}
    by_name = {"by-name": _by_name_table(pages.stored("int8-by-name"))}
    return pages.filled(PAGE, _tables(pages.stored("precision")) | avx2 | by_name)


if __name__ == "__main__":
    PAGE.write_text(page_text())
