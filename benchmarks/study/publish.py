"""Writes the study's tables and plots into docs/study.md."""

import json
from collections.abc import Mapping, Sequence

import numpy as np

from benchmarks import pages, results
from benchmarks.pages import table
from benchmarks.study.arms import PAIRWISE, TRACE_PAIRWISE, Arms, estimate
from benchmarks.study.claims import claims
from benchmarks.study.workloads import DEVICES, HOME, LATER

PAGE = pages.DOCS / "study.md"
RESULTS = results.FOLDER / "study.json"

_MEASURES = ("Top-1", "Top-5", "Pairwise", "Trace top-1", "Trace top-5", "Trace pairwise")
_SAMPLERS = ("random", "rdu", "representativeness", "diversity", "uncertainty")
_METHODS = ("scratch", "finetune", "moses", "mtl", "ckd")
_CONTINUAL = ("ckd", "finetune", "scratch")


def _means(arms: Arms, arm: str, devices: Sequence[str]) -> list[str]:
    return [f"{mean:.3f}" for mean in arms.of(arm, devices).mean(0)]


def _comparison(
    arms: Arms, heading: str, titles: Mapping[str, str], devices: Sequence[str] = ()
) -> str:
    """The first arm is the control."""
    control, rows = next(iter(titles)), []
    for arm, title in titles.items():
        gains = [
            "" if arm == control else f"{arms.gain(arm, control, devices, column):+.3f}"
            for column in (PAIRWISE, TRACE_PAIRWISE)
        ]
        rows.append([title, *_means(arms, arm, devices), *gains])
    return table([heading, *_MEASURES, "Pairwise gain", "On traces"], rows)


def _claims(arms: Arms) -> str:
    rows = [
        [c.title, c.verdict, f"{c.least:.2f}", f"{c.measured:{'+' * c.is_difference}.3f}"]
        for c in claims(arms)
    ]
    return table(["Claim, in pairwise unless stated", "Verdict", "At least", "Measured"], rows, 2)


def _accuracy(arms: Arms) -> str:
    rows = [
        [title, f"`{arm}`", *_means(arms, arm, devices)]
        for title, devices in (*((device, [device]) for device in DEVICES), ("Mean", DEVICES))
        for arm in ("mamba", "random")
    ]
    return table(["Device", "Ranker", *_MEASURES], rows, 2)


def _speed(arms: Arms) -> str:
    rows = [[f"`{name}`", *(f"{n:,}" for n in x)] for name, x in arms.raw["speed"].items()]
    return table(["Model", "Parameters", "Candidates scored per second, on one thread"], rows)


def _after(method: str, device: str) -> str:
    return "mamba" if device == HOME else f"{method}-after-{device}"


def _continual_pairwise(arms: Arms, method: str, learnt: str, judged: str) -> float:
    arm = "unadapted" if learnt == HOME != judged else _after(method, learnt)
    return arms.of(arm, [judged])[:, PAIRWISE].mean()


def _matrix(arms: Arms) -> str:
    rows = []
    for method, learnt in (("", HOME), *((m, d) for m in _CONTINUAL for d in LATER)):
        size = f"{arms.of(f'ckd-bytes-after-{learnt}').max() / 1e3:.0f} kB"
        rows.append(
            [
                f"{learnt}, by `{method}`" if method else learnt,
                *(f"{_continual_pairwise(arms, method, learnt, d):.3f}" for d in DEVICES),
                size if method in ("", "ckd") else "",
            ]
        )
    return table(["After learning", *(f"Pairwise on {d}" for d in DEVICES), "File"], rows)


def _replay(arms: Arms) -> str:
    def logs(method: str) -> np.ndarray:
        return np.mean([np.log(arms.of(f"replay-{method}", [d])) for d in LATER], axis=0)

    rows = []
    for method in ("random", "unadapted", *_METHODS):
        cells = [method if method == "unadapted" else f"`{method}`"]
        for ours, control in zip(logs(method).T, logs("scratch").T, strict=True):
            ratio = "{:.2f}x [{:.2f}, {:.2f}]".format(*np.exp(estimate(control - ours)))
            cells += [f"{np.exp(ours.mean()):.1f}", "" if method == "scratch" else ratio]
        rows.append(cells)
    sooner = "Sooner than `scratch`"
    return table(["Start", "Trials, random start", sooner, "Trials, trace", sooner], rows)


def _named(prefix: str, names: Sequence[str], suffix: str = "") -> dict[str, str]:
    return {f"{prefix}{name}{suffix}": f"`{name}`" for name in names}


def tables(study: dict) -> dict[str, str]:
    arms, home, everything = Arms(study["arms"]), [HOME], {"mamba": "all records"}
    unadapted = {"unadapted": "unadapted"}
    splits = ("by-kernel", "within-kernel", "by-operator", "by-device")
    return {
        "cost": f"It took {study['core_hours']:.1f} core-hours on {' and '.join(study['cpus'])}.",
        "claims": _claims(arms),
        "accuracy": _accuracy(arms),
        "models": _comparison(arms, HOME, _named("", ("tlp", "tlp-enriched", "mamba")), home),
        "speed": _speed(arms),
        "samplers": _comparison(arms, "10% by", _named("sampler-", _SAMPLERS) | everything, home),
        "pruning": _comparison(
            arms, "55% by", everything | _named("pruned-", ("verma", "random")), home
        ),
        "matrix": _matrix(arms),
        "continual": "\n\n".join(
            _comparison(arms, d, unadapted | _named("", _CONTINUAL, f"-after-{d}"), [d])
            for d in LATER
        ),
        "transfer": "\n\n".join(
            _comparison(arms, d, unadapted | _named("small-", _METHODS), [d]) for d in LATER
        ),
        "mtl-tlp": _comparison(arms, " and ".join(LATER), _named("", ("tlp", "mtl-tlp")), LATER),
        "left-out": "\n\n".join(
            _comparison(
                arms, f"{d} unseen", {"joint-blind": "no hardware", "joint": "`joint`"}, [d]
            )
            for d in DEVICES
        ),
        "splits": _comparison(arms, "Split", {f"split-{s}": s.replace("-", " ") for s in splits}),
        "replay": _replay(arms),
    }


def page_text() -> str:
    return pages.filled(PAGE, tables(json.loads(RESULTS.read_text())))


def _draw_claims(arms: Arms) -> None:
    shown = [claim for claim in claims(arms) if claim.is_difference]
    figure = pages.new_figure(8.5, 1 + 0.26 * len(shown))
    axes = figure.subplots()
    for row, claim in enumerate(shown):
        mean, low, high = claim.measured
        colour = pages.COLOURS[0 if mean >= claim.least else 3]
        axes.errorbar(mean, row, xerr=[[mean - low], [high - mean]], fmt="o", ms=4, color=colour)
        axes.plot([claim.least] * 2, [row - 0.5, row + 0.5], color="black", linewidth=0.8)
    axes.set_yticks(range(len(shown)), [c.title.replace("`", "") for c in shown], fontsize=8)
    axes.set_ylim(len(shown) - 0.5, -0.5)
    axes.set_xlabel("Gain and its 95% interval. The black mark is the target.")
    pages.save(figure, "study-claims.svg")


def _draw_forgetting(arms: Arms) -> None:
    figure = pages.new_figure(8.5, 2.9)
    for judged, axes in zip(DEVICES, figure.subplots(1, len(DEVICES), sharey=True), strict=True):
        for method, colour in zip(_CONTINUAL, pages.COLOURS, strict=False):
            curve = [_continual_pairwise(arms, method, learnt, judged) for learnt in DEVICES]
            axes.plot(DEVICES, curve, "o-", color=colour, label=method)
        axes.set(title=f"Pairwise on {judged}", xlabel="After learning")
    figure.axes[0].legend(frameon=False)
    pages.save(figure, "study-forgetting.svg")


if __name__ == "__main__":
    PAGE.write_text(page_text())
    for draw in (_draw_claims, _draw_forgetting):
        draw(Arms(json.loads(RESULTS.read_text())["arms"]))
