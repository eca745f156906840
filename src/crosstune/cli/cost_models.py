"""The commands that train and judge cost models."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from crosstune.cli import options
from crosstune.cli.options import AsJson, OutFile, Seed, print_json
from crosstune.cli.values import parse_budget
from crosstune.errors import UsageError
from crosstune.report import cost_models as report

Sampler = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="Which records to pay for: rdu, random, representativeness, diversity or uncertainty.",
    ),
]
_USUAL_SAMPLER, _USUAL_SHARE = "rdu", 0.1


def train(
    device: Annotated[
        list[str],
        typer.Option(metavar="NAME", help="Whose records to learn. Repeat it for several."),
    ],
    out: OutFile,
    cost_model: Annotated[
        str, typer.Option(metavar="NAME", help="mamba, tlp, mtl-tlp, joint, tenset-mlp or xgb.")
    ] = "mamba",
    sampler: Sampler = None,
    share: Annotated[
        float | None, typer.Option(help="Of the records. Default: all, or 0.1 with a sampler.")
    ] = None,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Train a cost model on stored records."""
    from crosstune.commands import train as train_command
    from crosstune.commands import training_data

    share = (1.0 if sampler is None else _USUAL_SHARE) if share is None else share
    choice = training_data.Sampling(_USUAL_SAMPLER if sampler is None else sampler, share, seed)
    result = train_command.train(device, out, cost_model, choice, report.percentages("training"))
    (print_json if as_json else report.print_training)(result)


def adapt(
    source: Annotated[
        Path | None,
        typer.Option("--from", metavar="FILE", help="Default: your knowledge base."),
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Whose records to learn. Default: measure this machine."),
    ] = None,
    out: Annotated[
        str | None,
        typer.Option("-o", "--out", metavar="FILE", help="For this machine: your knowledge base."),
    ] = None,
    method: Annotated[
        str, typer.Option(metavar="NAME", help="ckd, moses, mtl, finetune or scratch.")
    ] = "ckd",
    sampler: Sampler = _USUAL_SAMPLER,
    share: Annotated[
        float, typer.Option(help="Of the device's records, or of the candidates drawn.")
    ] = _USUAL_SHARE,
    budget: Annotated[
        str | None, typer.Option(metavar="TIME", help="For this machine. Default: 10m.")
    ] = None,
    threads: options.Threads = None,
    target: options.Target = None,
    on: options.On = None,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Teach a trained cost model this machine, or another device from its stored records."""
    if device is not None and {budget, threads, target, on} != {None}:
        raise UsageError("--budget, --threads, --target and --on are for measuring. Drop --device.")
    from crosstune.commands import adapt as adapt_command
    from crosstune.commands import training_data
    from crosstune.knowledge.base import current_path
    from crosstune.sites.placement import placed
    from crosstune.tuning.budget import Budget

    choice = training_data.Sampling(str(sampler), share, seed)
    if device is None:
        time = Budget(parse_budget("10m" if budget is None else budget), options.STARTED)
        watcher = report.trial_counts("measuring")
        with placed(on, target, threads) as place:
            outcome = adapt_command.adapt_to_machine(
                source, out, method, choice, place, time, watcher
            )
        (print_json if as_json else report.print_adaptation)(outcome)
    elif out is None:
        raise UsageError("With --device, name the file to write with -o.")
    else:
        source = source or current_path()
        result = adapt_command.adapt_to_records(
            source, device, out, method, choice, report.percentages("adapting")
        )
        (print_json if as_json else report.print_training)(result)


def evaluate(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A file that `train` wrote.")],
    device: Annotated[str, typer.Option(metavar="NAME", help="Whose records to rank.")],
    as_json: AsJson = False,
) -> None:
    """Show how well a cost model ranks a device's stored records."""
    from crosstune.commands import evaluate as evaluate_command

    result = evaluate_command.evaluate(file, device)
    if result.trained_kernels:
        print(
            f"warning: the model was trained on {result.trained_kernels} of these {result.kernels} "
            "kernels, which flatters it.",
            file=sys.stderr,
        )
    (print_json if as_json else report.print_evaluation)(result)
