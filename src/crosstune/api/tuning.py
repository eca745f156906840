"""`tune`: its arguments, their checks and its result."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

from crosstune.api.budget import Budget
from crosstune.api.destination import Destination
from crosstune.api.progress import Observer
from crosstune.errors import UsageError


@dataclass(frozen=True)
class TuneResult:
    path: Path
    checked: bool  # False if nothing at hand can run it.
    latency_s: float | None  # None unless the very device ran it.
    onnxruntime_latency_s: float | None  # On this machine's CPU, and None for another machine.
    speedup: float | None  # Over ONNX Runtime: the median of paired ratios.
    elapsed_s: float
    trials: int  # Candidates timed in this run.
    trials_reused: int  # Found in the store for these kernels and this device.
    kernels: int
    cpu: str
    gpu: str | None
    target: str
    threads: int
    interrupted: bool  # Ctrl-C ended the search early.
    learned: bool  # The knowledge base has new weights from this run.


@dataclass(frozen=True)
class Settings:
    budget_s: float = 300.0
    trials: int | None = None
    shapes: Mapping[str, Sequence[int]] | None = None
    threads: int | None = None
    target: str | None = None
    seed: int = 0
    cost_model: str | os.PathLike[str] = "mamba"
    learn: bool = True
    on: str | None = None
    device: str | None = None

    def __post_init__(self) -> None:
        shapes = {} if self.shapes is None else self.shapes
        if not isinstance(shapes, Mapping) or not all(
            isinstance(shape, Iterable) and all(isinstance(n, Integral) for n in shape)
            for shape in shapes.values()
        ):
            raise UsageError(f'Give shapes like {{"input_ids": (1, 128)}}, not {self.shapes!r}.')
        for name, count in (("Trials", self.trials or 0), ("The seed", self.seed)):
            if not isinstance(count, Integral) or count < 0:
                raise UsageError(f"{name} must be a whole number, 0 or more: {count!r}.")


def tune(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    budget_s: float = 300.0,
    trials: int | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    threads: int | None = None,
    target: str | None = None,
    seed: int = 0,
    cost_model: str | os.PathLike[str] = "mamba",
    learn: bool = True,
    on: str | None = None,
    device: str | None = None,
) -> TuneResult:
    """Tunes `model` and writes it to `out`, if it matches ONNX Runtime.

    `model` is an ONNX file, `hf:OWNER/NAME` or `zoo:NAME`. `budget_s` is wall-clock time for the
    whole call, and `trials` caps the candidates that it times. `shapes` fixes dynamic inputs by
    name. `cost_model` is a cost model's name, or a file that `crosstune train` wrote. With
    `learn`, the default model is taught what this run measures, for later runs to start from.

    `on` is where to measure: `local`, `ssh://user@host` or `ray://host:port`. `target` defaults
    to the CPU there, and is `cuda` for the GPU. With `trials=0` it may name hardware that is not
    there, such as `aarch64`, and the result then says that it is not checked. Or `device` names
    one whose records are in the store.

    Ctrl-C ends the search and writes the best model so far. Every refusal is a `CrosstuneError`,
    and leaves `out` as it was.
    """
    settings = Settings(
        budget_s, trials, shapes, threads, target, seed, cost_model, learn, on, device
    )
    return run_tuning(model, out, settings, lambda progress: None, time.monotonic())


def run_tuning(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    settings: Settings,
    observer: Observer,
    started: float,
) -> TuneResult:
    """`tune`, watched, with the budget counted from the `time.monotonic()` of `started`."""
    # The quick checks come before the slow imports.
    from crosstune.api.placement import placed
    from crosstune.frontend.source import open_model
    from crosstune.records.store import Store

    budget = Budget(settings.budget_s, started)
    if not isinstance(model, str | os.PathLike):
        raise UsageError(f"The model is a {type(model).__name__}. Pass the path of an ONNX file.")
    destination, times = Destination(out), settings.trials != 0
    with placed(settings.on, settings.target, settings.threads, times, settings.device) as place:
        source = open_model(
            model, {name: tuple(map(int, x)) for name, x in (settings.shapes or {}).items()}
        )
        destination.refuse_if_same(source.path, "the model")
        with Store() as store:
            from crosstune.api.job import Job

            return Job(source, destination, place, settings, observer, budget).run(store)
