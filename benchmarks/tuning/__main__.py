"""Runs the named parts, or those that have no result. Each part is measured on one machine."""

import argparse
import sys
from functools import partial

from benchmarks import results
from benchmarks.tuning import arms, live, offline, parts, pools, product
from crosstune.knowledge.base import shipped
from crosstune.runtime.cpu import processor_name

TRIALS = 1000

PARTS = {
    "first-run": product.first_run,
    "pools": pools.measure,
    "ranking": offline.ranking,
    "shipped": partial(offline.ranking, ["mamba"]),  # Quick, so it can follow each new one.
    "replay": offline.replays,
    "new-platform": offline.new_platform,
    **{
        f"models-{name}": partial(live.comparison, name, ("crosstune", *arms.COST_MODELS), TRIALS)
        for name in ("resnet50", "mobilenetv2", "bert-tiny")
    },
    "ablation": partial(live.comparison, "resnet18", ("crosstune", *arms.ABLATIONS), 2 * TRIALS),
    **{
        f"budgets-{name}": partial(product.budgets, name)
        for name in ("resnet18", "mobilenetv2", "minilm")
    },
    **{f"stock-{name}": partial(product.stock, name) for name in ("resnet18", "bert-tiny")},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    named = parser.parse_args().parts
    if unknown := [name for name in named if name not in PARTS]:
        sys.exit(f"No such part: {', '.join(unknown)}. Choose from {', '.join(PARTS)}.")
    results.WORK.mkdir(parents=True, exist_ok=True)
    for name in named or [name for name in PARTS if name not in parts.read()]:
        parts.update(
            name, {"cpu": processor_name(), "knowledge": shipped().origin, **PARTS[name]()}
        )
        print(f"{name}: done", flush=True)


if __name__ == "__main__":
    main()
