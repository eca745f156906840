"""The commands for other machines: `devices` and `bundle`."""

from __future__ import annotations

from typing import Annotated

import typer

from crosstune.cli import options
from crosstune.cli.values import parse_shapes
from crosstune.report import hardware as report
from crosstune.report.cost_models import percentages


def devices(on: options.On = None, as_json: options.AsJson = False) -> None:
    """List the CPUs and GPUs that there are to tune for."""
    from crosstune.commands import devices as devices_command

    rows = devices_command.devices(on)
    if as_json:
        options.print_json({"devices": rows})
    else:
        report.print_devices(rows)


def bundle(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="As for `tune`.")],
    out: options.OutFile,
    trials: Annotated[int, typer.Option(min=1, help="The most candidates to pack.")] = 1000,
    shape: options.Shapes = None,
    threads: options.Threads = None,
    target: options.Target = None,
    precision: options.Precision = None,
    device: options.StoredDevice = None,
    python: Annotated[
        str | None, typer.Option(metavar="3.12", help="Pack NumPy too, for this version.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the choice of candidates.")] = 0,
    as_json: options.AsJson = False,
) -> None:
    """Pack built candidates and the agent into one file, for a machine with no network."""
    shapes = parse_shapes(shape or [])
    from crosstune.commands import bundle as bundle_command

    aim, watcher = bundle_command.device_for(target, threads, device), percentages("building")
    result = bundle_command.bundle(
        models,
        shapes,
        out,
        aim,
        trials=trials,
        python=python,
        seed=seed,
        on_progress=watcher,
        precision=precision,
    )
    (options.print_json if as_json else report.print_bundle)(result)
