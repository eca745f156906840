"""Builds a language model in mixes of precisions, and measures how far each diverges."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from crosstune.check.cases import Case
from crosstune.check.language.divergence import divergences, outputs_of
from crosstune.compiler.assemble import Variant
from crosstune.graph.decoder.mixer import LADDER, DecoderMixer
from crosstune.graph.network import Network
from crosstune.kernel.blocks import BITS
from crosstune.measure.agent import ModelRun
from crosstune.tuning.drafts import Drafts


class DivergenceTrials:
    """For `mixing.choose`, whose errors add up as squares. So they are roots of divergences."""

    lowest_is_fastest = True

    def __init__(
        self,
        variant: Variant,
        mixer: DecoderMixer,
        lowest: str,
        cases: Sequence[Case],
        drafts: Drafts,
    ) -> None:
        self._variant, self._mixer, self._cases, self._drafts = variant, mixer, cases, drafts
        self.layers: Sequence[int] = mixer.groups
        self.ladder: Sequence[str] = LADDER[LADDER.index(lowest) :]
        self._errors: dict[tuple[str, ...], float] = {}

    def calibrate(self) -> None:
        """Measures the inputs of each layer on the cases, if any layer may be quantised."""
        if self.ladder[0].startswith("int"):
            probed = self._mixer(dict.fromkeys(self.layers, "int8"), probed=True)
            self._mixer.calibrate(run.probes for run in self._runs(probed))

    def _runs(self, network: Network) -> Iterator[ModelRun]:
        variant = self._variant._replace(network=network)
        return self._drafts.run_untuned(variant, [case.inputs for case in self._cases], {})

    def error(self, precisions: Mapping[int, str]) -> float:
        """A group that is not named has the second precision, which loses next to nothing."""
        mix = tuple(precisions.get(group, self.ladder[1]) for group in self.layers)
        if mix not in self._errors:
            pairs = zip(self._runs(self._mixer(dict(enumerate(mix)))), self._cases, strict=True)
            found = [divergences(outputs_of(run)[0], x.expected.outputs[0]) for run, x in pairs]
            self._errors[mix] = math.sqrt(np.concatenate(found).mean())
        return self._errors[mix]

    def loss(self, precisions: Mapping[int, str]) -> float:
        """Beside what the lowest precision loses, any other's loss is too little to matter."""
        return self.error(precisions) if self.ladder[0] in precisions.values() else 0.0

    def latencies_s(self, precision: str) -> Mapping[int, float]:
        """A token takes as long as its weights take to read."""
        return {n: 1e-11 * BITS[precision] * self._mixer.weights_read(n) for n in self.layers}
