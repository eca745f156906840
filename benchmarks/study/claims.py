"""What the methods are meant to achieve, and whether they do. All are on the random start."""

from typing import NamedTuple

from benchmarks.study.arms import PAIRWISE, TOP1, TOP5, TRACE_PAIRWISE, Arms, Estimate, estimate
from benchmarks.study.workloads import DEVICES, HOME, LATER


class Claim(NamedTuple):
    title: str
    measured: Estimate
    least: float = 0.0
    is_difference: bool = True

    @property
    def verdict(self) -> str:
        if self.measured.mean >= self.least:
            return "met" if self.measured.low >= self.least else "met, within noise"
        return "**missed**" if self.measured.high < self.least else "**missed**, within noise"


def claims(arms: Arms) -> list[Claim]:
    ours, home, last = arms.of("mamba", DEVICES), [HOME], LATER[-1]
    found = [
        Claim(f"`mamba`, three devices: {title}", estimate(ours[:, column]), least, False)
        for title, column, least in (
            ("top-1", TOP1, 0.75),
            ("pairwise", PAIRWISE, 0.79),
            ("pairwise on traces", TRACE_PAIRWISE, 0.72),
        )
    ]
    found += [
        Claim("`mamba` over `tlp`", arms.gain("mamba", "tlp", home)),
        Claim("`mamba` over `tlp` with its features", arms.gain("mamba", "tlp-enriched", home)),
        Claim("RDU's 10% over all records", arms.gain("sampler-rdu", "mamba", home), -0.02),
        Claim("RDU's 10% over a random 10%", arms.gain("sampler-rdu", "sampler-random", home)),
        Claim("Pruned by 45% over all records", arms.gain("pruned-verma", "mamba", home), -0.01),
    ]
    for device in LATER:
        ckd, on = f"ckd-after-{device}", [device]
        found += [
            Claim(
                f"`ckd` on {device} over unadapted: top-5", arms.gain(ckd, "unadapted", on, TOP5)
            ),
            Claim(f"`ckd` on {device} over unadapted", arms.gain(ckd, "unadapted", on)),
            *(
                Claim(f"`ckd` on {device} over `{m}`", arms.gain(ckd, f"{m}-after-{device}", on))
                for m in ("finetune", "scratch")
            ),
        ]
    for device, learnt in ((HOME, "mamba"), (LATER[0], f"ckd-after-{LATER[0]}")):
        kept = arms.gain(f"ckd-after-{last}", learnt, [device])
        found.append(Claim(f"`ckd` on {device}: at the end, over when it was learnt", kept, -0.03))
    found += [
        Claim(f"`{method}` with 7% over {title}", arms.gain(f"small-{method}", control, LATER))
        for method in ("moses", "mtl")
        for title, control in (("`scratch`", "small-scratch"), ("unadapted", "unadapted"))
    ]
    title = "`joint` on an unseen device, over no hardware features"
    return [*found, Claim(title, arms.gain("joint", "joint-blind", DEVICES))]
