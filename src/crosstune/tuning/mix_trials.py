"""Builds and runs mixes of precisions on the device, for `mixing` to choose among."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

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
        self._cases, device = cases.cases[:_MOST_RUNS], drafts.place.device
        self.layers: Sequence[int] = mixer.layers
        self.ladder: Sequence[str] = ladder(device, lowest)
        dot = best_dot(lowest, device.isa, device.extensions)
        # At twice the rate or less, float32 may win by Winograd's algorithm.
        self.lowest_is_fastest = not dot or dot.depth > 2 * dot.cost
        if lowest == "int8":
            mixer.samples = self._samples(cases)

    def _runs(self, network: Network, cases: Sequence[Case]) -> Iterator[ModelRun]:
        variant = self._variant._replace(network=network)
        for run in self._drafts.run_untuned(variant, [case.inputs for case in cases], {}):
            if run.fault:
                raise MismatchError(
                    f"{variant.source.name}: with narrow layers, it fails. {run.fault}"
                )
            yield run

    def _samples(self, cases: Cases) -> dict[str, Sample]:
        """A tensor that is not always finite has none, so the layers that read it stay floats."""
        parts: dict[str, list[tuple[Array, Array, Array]]] = defaultdict(list)
        rng, count = np.random.default_rng(0), max(_SAMPLED_ROWS // len(cases.cases), 16)
        for run in self._runs(self._mixer.probed(), cases.cases):
            for name, values in run.probes.items():
                rows = values.reshape(-1, values.shape[-1]).astype(np.float32, copy=False)
                parts[name].append(
                    (rows.min(0), rows.max(0), rows[rng.permutation(len(rows))[:count]])
                )
        samples = {}
        for name, own in parts.items():
            lows, highs, rows_of = zip(*own, strict=True)
            if np.isfinite([lows, highs]).all():
                samples[name] = Sample(np.min(lows, 0), np.max(highs, 0), np.vstack(rows_of))
        return samples

    def _outputs(self, precisions: Precisions) -> Sequence[accuracy.Outputs]:
        return [run.outputs for run in self._runs(self._mixer(precisions), self._cases)]

    @cached_property
    def _in_float32(self) -> Sequence[accuracy.Outputs]:
        return self._outputs({})

    def error(self, precisions: Precisions) -> float:
        expected = (case.expected.outputs for case in self._cases)
        return max(accuracy.errors(self._outputs(precisions), expected))

    def loss(self, precisions: Precisions) -> float:
        return max(accuracy.errors(self._outputs(precisions), self._in_float32))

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
