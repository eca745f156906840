"""`tune`: its arguments, their checks and its result."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from crosstune.api.budget import Budget
from crosstune.api.destination import Destination
from crosstune.api.progress import Observer
from crosstune.errors import UsageError

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch.export import ExportedProgram
    from torch.nn import Module

    Inputs = Mapping[str, NDArray[Any]] | str | os.PathLike[str]

Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class TuneResult:
    path: Path
    checked: bool  # False if nothing at hand can run it.
    checked_against: str | None  # Whose outputs it matched.
    latency_s: float | None  # None unless the very device ran it.
    onnxruntime_latency_s: float | None  # On this machine's CPU, and None for another machine.
    speedup: float | None  # Over ONNX Runtime: the median of paired ratios.
    elapsed_s: float
    trials: int  # Candidates timed in this run.
    trials_reused: int  # Found in the store for these kernels and this device.
    kernels: int
    shapes: int  # How many sets. The latencies are of one run at each.
    cpu: str
    gpu: str | None
    target: str
    threads: int
    interrupted: bool  # Ctrl-C ended the search early.
    learned: bool  # The knowledge base has new weights from this run.


def listed(value: Any) -> list[Any]:
    """For an argument that is one thing, a list of them, or None."""
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _are_shapes(shapes: Any) -> bool:
    return isinstance(shapes, Mapping) and all(
        isinstance(shape, Iterable) and all(isinstance(n, Integral) for n in shape)
        for shape in shapes.values()
    )


@dataclass(frozen=True)
class Settings:
    budget_s: float = 300.0
    trials: int | None = None
    shapes: Shapes | Sequence[Shapes] | None = None
    threads: int | None = None
    target: str | None = None
    seed: int = 0
    cost_model: str | os.PathLike[str] = "mamba"
    learn: bool = True
    on: str | None = None
    device: str | None = None
    inputs: Inputs | Sequence[Inputs] | None = None
    example_inputs: Any = None

    def __post_init__(self) -> None:
        if not all(map(_are_shapes, listed(self.shapes))):
            raise UsageError(f'Give shapes like {{"input_ids": (1, 128)}}, not {self.shapes!r}.')
        for name, count in (("Trials", self.trials or 0), ("The seed", self.seed)):
            if not isinstance(count, Integral) or count < 0:
                raise UsageError(f"{name} must be a whole number, 0 or more: {count!r}.")


def tune(
    model: str | os.PathLike[str] | Module | ExportedProgram,
    out: str | os.PathLike[str],
    *,
    budget_s: float = 300.0,
    trials: int | None = None,
    shapes: Shapes | Sequence[Shapes] | None = None,
    threads: int | None = None,
    target: str | None = None,
    seed: int = 0,
    cost_model: str | os.PathLike[str] = "mamba",
    learn: bool = True,
    on: str | None = None,
    device: str | None = None,
    inputs: Inputs | Sequence[Inputs] | None = None,
    example_inputs: Any = None,
) -> TuneResult:
    """Tunes `model` and writes it to `out`, if it matches ONNX Runtime.

    `model` is an ONNX file, `hf:OWNER/NAME` or `zoo:NAME`. `budget_s` is wall-clock time for the
    whole call, and `trials` caps the candidates that it times. `shapes` fixes dynamic inputs by
    name. `cost_model` is a cost model's name, or a file that `crosstune train` wrote. With
    `learn`, the default model is taught what this run measures, for later runs to start from.

    `model` may also be a .pt2 file, or a PyTorch module with its `example_inputs`. For the others,
    `inputs` are real ones to check on, as arrays by name or as an .npz file. They fix the shapes.
    A list of `shapes`, or of `inputs`, puts them all into one file.

    `on` is where to measure: `local`, `ssh://user@host` or `ray://host:port`. `target` defaults
    to the CPU there, and is `cuda` for the GPU. With `trials=0` it may name hardware that is not
    there, such as `aarch64`, and the result then says that it is not checked. Or `device` names
    one whose records are in the store.

    Ctrl-C ends the search and writes the best model so far. Every refusal is a `CrosstuneError`,
    and leaves `out` as it was.
    """
    search = budget_s, trials, shapes, threads, target, seed, cost_model, learn
    settings = Settings(*search, on, device, inputs, example_inputs)
    return run_tuning(model, out, settings, lambda progress: None, time.monotonic())


def run_tuning(
    model: str | os.PathLike[str] | Module | ExportedProgram,
    out: str | os.PathLike[str],
    settings: Settings,
    observer: Observer,
    started: float,
) -> TuneResult:
    """`tune`, watched, with the budget counted from the `time.monotonic()` of `started`."""
    # The quick checks come before the slow imports.
    from crosstune.api.opening import opened
    from crosstune.api.placement import placed
    from crosstune.records.store import Store

    budget = Budget(settings.budget_s, started)
    destination, times = Destination(out), settings.trials != 0
    for path, what in (
        (model, "the model"),
        *((x, "the file of inputs") for x in listed(settings.inputs)),
    ):
        if isinstance(path, str | os.PathLike) and Path(path).exists():
            destination.refuse_if_same(Path(path), what)
    with (
        placed(settings.on, settings.target, settings.threads, times, settings.device) as place,
        opened(model, settings) as variants,
    ):
        for source, _ in variants:
            destination.refuse_if_same(source.path, "the model")
        with Store() as store:
            from crosstune.api.job import Job

            return Job(variants, destination, place, settings, observer, budget).run(store)
