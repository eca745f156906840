"""Tunes for each of several targets in turn, and puts them all into one file."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import IO

from crosstune.compiler.artifact_writer import merge
from crosstune.destination import Destination, Withheld
from crosstune.errors import UsageError
from crosstune.measure.host import check_target, is_gpu
from crosstune.runtime import cpu
from crosstune.tuning.budget import Budget
from crosstune.tuning.result import TuneResult
from crosstune.tuning.settings import Settings

_MERGING_S = 1.0


def each_target(settings: Settings) -> list[Settings]:
    if not isinstance(settings.target, str) or "," not in settings.target:
        return [settings]
    targets = [name.strip() for name in settings.target.split(",")]
    for target in targets:
        check_target(target, None)
    if not all(targets) or len(set(map(cpu.split_target, targets))) < len(targets):
        raise UsageError(f"Name each target once, as in x86-64-v3,x86-64-v4: {settings.target!r}.")
    if any(map(is_gpu, targets)) or settings.device is not None:
        raise UsageError("A list of targets is for CPUs, and not for cuda or --device. Name one.")
    return [replace(settings, target=target) for target in targets]


def tune_each(
    each: Sequence[Settings],
    destination: Destination,
    budget: Budget,
    tune_one: Callable[[Settings, Destination, Budget], TuneResult],
) -> TuneResult:
    """They get equal shares of the budget. The result is of the best one that was checked."""
    results: list[TuneResult] = []
    parts: list[IO[bytes]] = []
    with ExitStack() as stack:
        for done, settings in enumerate(each):
            share_s = (budget.remaining_s() - _MERGING_S) / (len(each) - done)
            own = Budget(max(share_s, 1e-3), time.monotonic())
            own.interrupted = any(result.interrupted for result in results)
            results.append(tune_one(settings, withheld := Withheld(destination, stack), own))
            parts.append(stack.enter_context(withheld.published()))
        with budget.deferring_interrupt(), destination.draft() as draft:
            merge(draft, parts)
            destination.publish(draft)
    by_target = {str(x.target): result for x, result in zip(each, results, strict=True)}
    checked = [target for target, result in by_target.items() if result.checked]
    if checked and (others := [target for target in by_target if target not in checked]):
        warnings.warn(
            f"The code for {' and '.join(others)} is not checked. On a machine that would load "
            f"it, run `crosstune bench {destination.path} --against MODEL`.",
            stacklevel=1,
        )
    shown = cpu.best_target(checked or list(by_target))
    return replace(
        by_target[shown],
        checked=len(checked) == len(results),
        elapsed_s=budget.elapsed_s(),
        trials=sum(result.trials for result in results),
        trials_reused=sum(result.trials_reused for result in results),
        interrupted=any(result.interrupted for result in results),
        learned=any(result.learned for result in results),
        target=shown,
        targets=tuple(by_target),
    )
