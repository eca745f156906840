"""What is kept beside a language model's export about the PyTorch model that it came from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path

from crosstune.arrays import Array, read_arrays, with_pasts_of, write_arrays
from crosstune.frontend.decoder.interface import LOGITS, MASK, TOKENS

_LIMIT = "limit.txt"


def with_whole_pasts(inputs: Mapping[str, Array]) -> dict[str, Array]:
    """Repeats or cuts each past to the length that the mask leaves before the new tokens."""
    return with_pasts_of(inputs[MASK].shape[1] - inputs[TOKENS].shape[1], inputs)


def record_run(export: Path, inputs: Mapping[str, Array], logits: Array) -> None:
    """`logits` are PyTorch's for `with_whole_pasts(inputs)`, so that a long past takes no space."""
    name = f"pytorch-{inputs[TOKENS].shape[1]}-of-{inputs[MASK].shape[1]}.npz"
    with export.with_name(name).open("wb") as file:
        write_arrays(file, {**inputs, LOGITS: logits})


def recorded_runs(export: Path, context: int) -> Iterator[tuple[dict[str, Array], Array]]:
    """Yields the inputs and the logits of each run that fits into the context."""
    runs = sorted(map(read_arrays, export.parent.glob("pytorch-*.npz")), key=lambda x: x[MASK].size)
    for arrays in (x for x in runs if x[MASK].size <= context):
        logits = arrays.pop(LOGITS)
        yield with_whole_pasts(arrays), logits


def record_limit(export: Path, tokens: int) -> None:
    export.with_name(_LIMIT).write_text(str(tokens), "utf-8")


def exported_limit(export: Path) -> int | None:
    """Returns the length past which the model does what the export does not, if there is one."""
    path = export.with_name(_LIMIT)
    return int(path.read_text("utf-8")) if path.exists() else None
