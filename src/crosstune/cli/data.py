"""The `crosstune data` commands."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from crosstune.cli.options import AsJson, OutFile, Seed, print_json
from crosstune.report import data as report
from crosstune.report.cost_models import percentages
from crosstune.report.text import print_line

app = typer.Typer(help="Import, count, export and prune tuning records.", no_args_is_help=True)


@app.command("import")
def import_logs(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Files or folders.")],
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="What the logs were measured on.")
    ] = None,
    properties: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A TOML file that describes a new device.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Add Ansor or TenSet logs, MetaSchedule databases or exported Parquet to the store."""
    from crosstune.commands import data

    watcher = report.ImportWatcher()
    result = data.import_logs(paths, device, properties, watcher.skipped, watcher.advanced)
    (print_json if as_json else report.print_import)(result)


@app.command()
def stats(as_json: AsJson = False) -> None:
    """Count the store's kernels and records for each device."""
    from crosstune.commands import data

    if as_json:
        print_json({"devices": data.stats()})
    else:
        report.print_stats(data.stats())


@app.command()
def export(path: Annotated[str, typer.Argument(metavar="FILE.parquet")]) -> None:
    """Write every record in the store to a Parquet file."""
    from crosstune.commands import data

    print_line(f"Wrote {data.export(path):,} records to {path}.")


@app.command()
def prune(
    out: OutFile,
    keep: Annotated[float, typer.Option(help="The largest share of the records to keep.")] = 0.55,
    device: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Whose records. Default: all.")
    ] = None,
    method: Annotated[str, typer.Option(metavar="NAME", help="verma or random.")] = "verma",
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Write a smaller training set to a Parquet file. The store stays as it is."""
    from crosstune.commands import data

    result = data.prune(
        device or [], out, keep=keep, method=method, seed=seed, on_progress=percentages("pruning")
    )
    if as_json:
        print_json(result)
    else:
        print_line(f"Wrote {result.kept:,} of {result.records:,} records to {result.path}.")
