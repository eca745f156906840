"""The `crosstune data` commands."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from crosstune.cli.options import AsJson, print_json
from crosstune.report import data as report

app = typer.Typer(help="Import, count and export tuning records.", no_args_is_help=True)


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
    from crosstune.api import data

    watcher = report.ImportWatcher()
    result = data.import_logs(paths, device, properties, watcher.skipped, watcher.advanced)
    (print_json if as_json else report.print_import)(result)


@app.command()
def stats(as_json: AsJson = False) -> None:
    """Count the store's kernels and records for each device."""
    from crosstune.api import data

    if as_json:
        print_json({"devices": data.stats()})
    else:
        report.print_stats(data.stats())


@app.command()
def export(path: Annotated[str, typer.Argument(metavar="FILE.parquet")]) -> None:
    """Write every record in the store to a Parquet file."""
    from crosstune.api import data

    print(f"Wrote {data.export(path):,} records to {path}.")
