"""Builds and runs mixes of precisions on the device, for `mixing` to choose among."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property

from crosstune.check import accuracy
from crosstune.check.cases import Cases
from crosstune.compiler.assemble import Variant
from crosstune.errors import MismatchError
from crosstune.graph.precision import Narrower, Precisions, layers_of
from crosstune.kernel.geometry import factors
from crosstune.kernel.types import Kernel
from crosstune.tuning.drafts import Drafts

Latencies = Callable[[Iterable[Kernel]], Mapping[Kernel, float]]


class MixTrials:
    def __init__(self, variant: Variant, cases: Cases, drafts: Drafts, timed: Latencies) -> None:
        """The variant's layers are in float32."""
        self._variant, self._cases, self._drafts, self._timed = variant, cases, drafts, timed
        self.layers, self.narrower = layers_of(variant.network), Narrower(variant.network)

    def _outputs(self, precisions: Precisions) -> Sequence[accuracy.Outputs]:
        variant = self._variant._replace(network=self.narrower(precisions))
        runs = self._drafts.run_untuned(variant, [case.inputs for case in self._cases.cases], {})
        if fault := next((run.fault for run in runs if run.fault), None):
            raise MismatchError(f"{variant.source.name}: with narrow layers, it fails. {fault}")
        return [run.outputs for run in runs]

    @cached_property
    def _in_float32(self) -> Sequence[accuracy.Outputs]:
        return self._outputs({})

    def error(self, precisions: Precisions) -> float:
        expected = (case.expected.outputs for case in self._cases.cases)
        return max(accuracy.errors(self._outputs(precisions), expected))

    def loss(self, precisions: Precisions) -> float:
        return max(accuracy.errors(self._outputs(precisions), self._in_float32))

    def latencies_s(self, precision: str) -> Mapping[int, float]:
        calls = self._variant.network.calls
        network = self.narrower(dict.fromkeys(self.layers, precision))
        # Copies come between the calls, but the products keep their order.
        numbers = (n for n, call in enumerate(calls) if factors(call.kernel))
        kernels = (call.kernel for call in network.calls if factors(call.kernel))
        own = dict(zip(numbers, kernels, strict=True))
        latencies_s = self._timed(own.values())
        return {layer: latencies_s[own[layer]] for layer in self.layers}
