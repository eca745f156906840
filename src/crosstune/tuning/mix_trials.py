"""Builds and runs mixes of precisions on the device, for `mixing` to choose among."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence

import numpy as np

from crosstune.arrays import Array
from crosstune.check import accuracy
from crosstune.check.cases import Case, Cases
from crosstune.compiler.assemble import Variant
from crosstune.errors import MismatchError
from crosstune.graph.mixer import Mixer, ladder
from crosstune.graph.network import Network
from crosstune.graph.precision import Precisions
from crosstune.graph.quantized_inputs import Sample
from crosstune.kernel.dots import best_dot
from crosstune.kernel.types import Kernel
from crosstune.measure.agent import ModelRun
from crosstune.tuning.drafts import Drafts

Latencies = Callable[[Iterable[Kernel]], Mapping[Kernel, float]]

_SAMPLED_ROWS = 2048  # Of each layer's input.
_MOST_RUNS = 16  # Of one mix.


class MixTrials:
    """Measures mixes on the inputs that are for choosing, and on any that `adopt` has added."""

    def __init__(
        self,
        variant: Variant,
        mixer: Mixer,
        lowest: str,
        cases: Cases,
        drafts: Drafts,
        timed: Latencies,
    ) -> None:
        self._variant, self._mixer, self._drafts, self._timed = variant, mixer, drafts, timed
        self._groups: list[Sequence[Case]] = [cases.cases[:_MOST_RUNS]]  # Each has its own error.
        self._in_float32: list[Sequence[accuracy.Outputs]] = []
        device = drafts.place.device
        self.layers: Sequence[int] = mixer.layers
        self.ladder: Sequence[str] = ladder(device, lowest)
        dot = best_dot(lowest, device.isa, device.extensions)
        # At twice the rate or less, float32 may win by Winograd's algorithm.
        self.lowest_is_fastest = not dot or dot.depth > 2 * dot.cost

    def _runs(self, network: Network, cases: Sequence[Case]) -> Generator[ModelRun, None, None]:
        variant = self._variant._replace(network=network)
        for run in self._drafts.run_untuned(variant, [case.inputs for case in cases], {}):
            if run.fault:
                raise MismatchError(
                    f"{variant.source.name}: with narrow layers, it fails. {run.fault}"
                )
            yield run

    def calibrate(self, cases: Cases, may_fix_ranges: bool) -> None:
        """Gives the mixer samples of each layer's input on these cases, which have to be real."""
        parts: dict[str, list[tuple[Array, Array, Array]]] = defaultdict(list)
        rng, count = np.random.default_rng(0), max(_SAMPLED_ROWS // len(cases.cases), 16)
        runs = self._runs(self._mixer.probed(), cases.cases)
        for case, run in zip(cases.cases, runs, strict=True):
            is_token = np.ravel(case.inputs.get(accuracy.MASK, ())) != 0
            for name, values in run.probes.items():
                rows = values.reshape(-1, values.shape[-1]).astype(np.float32, copy=False)
                if len(is_token) == len(rows) and is_token.any() and values.ndim < 4:
                    rows = rows[is_token]
                parts[name].append(
                    (rows.min(0), rows.max(0), rows[rng.permutation(len(rows))[:count]])
                )
        for name, found in parts.items():
            lows, highs, rows_of = zip(*found, strict=True)
            sample = Sample(np.min(lows, 0), np.max(highs, 0), np.vstack(rows_of), may_fix_ranges)
            self._mixer.samples[name] = sample if np.isfinite([lows, highs]).all() else None

    def _outputs(
        self, precisions: Precisions, groups: Sequence[Sequence[Case]]
    ) -> Iterator[Sequence[accuracy.Outputs]]:
        """Builds the mix once, and yields the outputs of each group's runs."""
        runs = self._runs(self._mixer(precisions), [case for group in groups for case in group])
        with contextlib.closing(runs):
            for group in groups:
                yield [run.outputs for run in itertools.islice(runs, len(group))]

    def _errors(self, precisions: Precisions, groups: Sequence[Sequence[Case]]) -> list[float]:
        pairs = zip(groups, self._outputs(precisions, groups), strict=True)
        return [max(accuracy.errors_of(self._variant.source, *pair)) for pair in pairs]

    def error(self, precisions: Precisions) -> float:
        return max(self._errors(precisions, self._groups))

    def loss(self, precisions: Precisions) -> float:
        if missing := self._groups[len(self._in_float32) :]:
            self._in_float32 += self._outputs({}, missing)
        feeds = ([case.inputs for case in group] for group in self._groups)
        sides = zip(feeds, self._outputs(precisions, self._groups), self._in_float32, strict=True)
        return max(max(accuracy.errors_on(self._variant.source, *side)) for side in sides)

    def adopt(self, precisions: Precisions, others: Sequence[Cases], max_error: float) -> bool:
        """Returns whether the mix exceeds the bound on any of the others that are not adopted yet.

        Those then count in every later measurement.
        """
        new = [x.cases for x in others if not any(x.cases is group for group in self._groups)]
        errors = self._errors(precisions, new) if new else []
        failed = [group for group, error in zip(new, errors, strict=True) if error > max_error]
        self._groups += failed
        return bool(failed)

    def latencies_s(self, precision: str) -> Mapping[int, float]:
        calls = self._mixer(dict.fromkeys(self.layers, precision)).calls
        typical = ranges.typical if (ranges := self._variant.source.ranges) else ()
        own = [(call.layer, call.kernel.at(typical)) for call in calls if call.layer is not None]
        latencies_s, totals_s = (
            self._timed(kernel for _, kernel in own),
            defaultdict[int, float](float),
        )
        for layer, kernel in own:  # One that runs in bands has a call for each.
            totals_s[layer] += latencies_s[kernel]
        return totals_s
