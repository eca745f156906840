"""Writes the tables of the study on public GPU logs into docs/evaluation.md."""

import numpy as np

from benchmarks import pages
from benchmarks.pages import table
from benchmarks.study.arms import PAIRWISE, TOP1, TOP5, TRACE_PAIRWISE, Arms, estimate
from benchmarks.study.workloads import DEVICES, HOME, LATER

PAGE = pages.DOCS / "evaluation.md"

# A title, the arm, its control, and the devices that both are judged on.
_COMPARISONS = (
    ("`mamba` over `tlp`", "mamba", "tlp", [HOME]),
    ("`mamba` over `tlp-enriched`", "mamba", "tlp-enriched", [HOME]),
    *(
        (f"A tenth by `{name}` over a random tenth", f"sampler-{name}", "sampler-random", [HOME])
        for name in ("rdu", "representativeness", "diversity", "uncertainty")
    ),
    ("A tenth by `rdu` over all records", "sampler-rdu", "mamba", [HOME]),
    ("Pruning to 55% by `verma` over all records", "pruned-verma", "mamba", [HOME]),
    ("Pruning to 55% by `verma` over random pruning", "pruned-verma", "pruned-random", [HOME]),
    *(
        (f"`{name}` on 7% of a new GPU over no adaptation", f"small-{name}", "unadapted", LATER)
        for name in ("ckd", "mtl", "finetune", "moses", "scratch")
    ),
    ("`mtl-tlp` on 7% of a new GPU over `tlp`", "mtl-tlp", "tlp", LATER),
    ("`joint` on an unseen GPU over no hardware features", "joint", "joint-blind", DEVICES),
    *(
        (f"Training on {title} over other kernels", f"split-{split}", "split-by-kernel", [])
        for title, split in (
            ("the test kernels' other records", "within-kernel"),
            ("other kinds of operator", "by-operator"),
            ("the test kernels on another GPU", "by-device"),
        )
    ),
)


def _accuracy(arms: Arms) -> str:
    columns = [TOP1, TOP5, PAIRWISE, TRACE_PAIRWISE]
    rows = [
        [title, f"`{arm}`", *(f"{x:.3f}" for x in arms.of(arm, devices).mean(0)[columns])]
        for title, arm, devices in (
            *((device, "mamba", [device]) for device in DEVICES),
            *(("Mean", arm, DEVICES) for arm in ("mamba", "random")),
        )
    ]
    header = ["GPU", "Cost model", "Top-1 score", "Top-5 score", "Pairwise accuracy"]
    return table([*header, "Pairwise accuracy on whole traces"], rows, 2)


def _comparisons(arms: Arms) -> str:
    rows = [
        [
            *(title, ", ".join(devices or [HOME])),
            *(f"{arms.gain(arm, control, devices, x):+.3f}" for x in (PAIRWISE, TRACE_PAIRWISE)),
        ]
        for title, arm, control, devices in _COMPARISONS
    ]
    header = ["Comparison", "Judged on", "Gain in pairwise accuracy", "Gain on whole traces"]
    return table(header, rows, 2)


def _speed(arms: Arms) -> str:
    rows = [[f"`{name}`", *(f"{n:,}" for n in x)] for name, x in arms.raw["speed"].items()]
    return table(["Cost model", "Parameters", "Candidates scored a second on one thread"], rows)


def _forgetting(arms: Arms) -> str:
    def pairwise(arm: str, device: str) -> str:
        return f"{arms.of(arm, [device])[:, PAIRWISE].mean():.3f}"

    rows = [[f"{HOME} alone", pairwise("mamba", HOME), *(pairwise("unadapted", d) for d in LATER)]]
    rows += [
        [
            f"Then {' and '.join(LATER)} by `{method}`",
            *(pairwise(f"{method}-after-{LATER[-1]}", device) for device in DEVICES),
        ]
        for method in ("ckd", "finetune", "scratch")
    ]
    return table(["Training", *(f"Pairwise accuracy on {device}" for device in DEVICES)], rows)


def _replay(arms: Arms) -> str:
    def log_trials(method: str) -> np.ndarray:
        return np.mean([np.log(arms.of(f"replay-{method}", [d])[:, 0]) for d in LATER], axis=0)

    saving = np.exp(estimate(log_trials("scratch") - log_trials("ckd")))
    return (
        "In replay, `ckd`'s saving in trials over `scratch`, to come within 3% of a kernel's best, "
        "is {:.2f}x [{:.2f}, {:.2f}].".format(*saving)
    )


def tables(study: dict) -> dict[str, str]:
    arms, cpus = Arms(study["arms"]), " and ".join(study["cpus"])
    return {
        "study-cost": f"The study takes {study['core_hours']:.1f} core-hours on {cpus}.",
        "study-accuracy": _accuracy(arms),
        "study-comparisons": _comparisons(arms),
        "study-speed": _speed(arms),
        "study-forgetting": _forgetting(arms),
        "study-replay": _replay(arms),
    }


def page_text() -> str:
    return pages.filled(PAGE, tables(pages.stored("study")))


if __name__ == "__main__":
    PAGE.write_text(page_text())
