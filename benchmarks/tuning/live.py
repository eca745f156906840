"""Arms that search a network on this machine, whose checkpoints are then timed in alternation."""

import statistics
import time
from collections.abc import Mapping, Sequence

import numpy as np

from benchmarks.cases import CASES
from benchmarks.tuning import arms, searching
from benchmarks.tuning.curves import Point
from crosstune.compiler.lowered import LoweredFeatures
from crosstune.frontend.importer import import_network
from crosstune.frontend.source import open_model
from crosstune.graph.network import Network
from crosstune.measure.host import host_device
from crosstune.measure.network_timer import PlacedCall
from crosstune.search.tournament import placed_calls
from crosstune.sites.runner import LiveRunner

_REHEARSALS, _TIMING_S = 5, 20.0


def network(name: str) -> Network:
    return import_network(open_model(CASES[name].model, CASES[name].shapes))


def comparison(name: str, contenders: Sequence[str], trials: int) -> dict:
    """Each arm's clock starts before its import, and leaves out its pretraining."""
    device, runs = host_device(threads=CASES[name].threads), {}
    network(name)  # So that the first arm does not pay alone for loading TVM.
    for contender in contenders:
        with LoweredFeatures() as lowered:
            arm = arms.make(contender, 0, lowered)
            with LiveRunner(device) as runner:
                started = time.monotonic()
                kernels = network(name).kernels
                runs[contender] = searching.search(
                    arm, kernels, device, runner, trials, started=started
                )
    with LiveRunner(device) as runner:
        return {"curves": _retimed(network(name), runs, runner)}


def _retimed(
    whole: Network, runs: Mapping[str, Sequence[searching.Checkpoint]], runner: LiveRunner
) -> dict[str, list[Point]]:
    calls, arena_bytes = placed_calls(whole)
    calls = [(kernel, places) for kernel, places in calls if kernel.op != "generic"]

    def lineup(checkpoint: searching.Checkpoint) -> tuple[PlacedCall, ...]:
        return tuple(PlacedCall(k, checkpoint.leaders[k], places) for k, places in calls)

    lineups = list(dict.fromkeys(lineup(point) for run in runs.values() for point in run))
    totals_s = []
    for _ in range(_REHEARSALS):
        if not (times_s := runner.time_networks(lineups, arena_bytes, _TIMING_S)):
            raise RuntimeError("the timing worker failed on the checkpoints")
        totals_s.append(np.sum(times_s, axis=1))
    latency_s = dict(
        zip(lineups, map(statistics.median, np.transpose(totals_s).tolist()), strict=True)
    )
    return {
        name: [Point(point.trials, point.seconds, latency_s[lineup(point)]) for point in run]
        for name, run in runs.items()
    }
