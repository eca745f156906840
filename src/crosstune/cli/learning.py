"""The commands that train and judge cost models."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from crosstune.cli.options import AsJson, print_json
from crosstune.report import learning as report


def train(
    device: Annotated[
        list[str],
        typer.Option(metavar="NAME", help="Whose records to learn. Repeat it for several."),
    ],
    out: Annotated[str, typer.Option("-o", "--out", metavar="FILE", help="The file to write.")],
    seed: Annotated[int, typer.Option(min=0, help="It fixes the result.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Train the Mamba cost model on stored records."""
    from crosstune.api import learning

    def show(done: float) -> None:
        print(f"training: {done:.0%}", file=sys.stderr)

    (print_json if as_json else report.print_training)(learning.train(device, out, seed, show))


def evaluate(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A file that `train` wrote.")],
    device: Annotated[str, typer.Option(metavar="NAME", help="Whose records to rank.")],
    as_json: AsJson = False,
) -> None:
    """Show how well a cost model ranks a device's stored records."""
    from crosstune.api import learning

    result = learning.evaluate(file, device)
    if result.trained_kernels:
        print(
            f"warning: the model was trained on {result.trained_kernels} of these {result.kernels} "
            "kernels, which flatters it.",
            file=sys.stderr,
        )
    (print_json if as_json else report.print_evaluation)(result)
