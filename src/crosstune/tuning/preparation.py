"""From an opened model to what is tuned: its network in the chosen precisions, and its check."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import partial

from crosstune.check.accuracy import usual_max_error
from crosstune.check.cases import Cases, generated_cases, given_cases
from crosstune.check.inputs import KINDS, ORDINARY_KINDS, sample_inputs
from crosstune.check.reference import Feed
from crosstune.check.sizes import cases_at_other_sizes
from crosstune.compiler.assemble import Variant
from crosstune.errors import UsageError
from crosstune.frontend.importer import import_mixer, lowest_precision
from crosstune.frontend.source import Source
from crosstune.graph.byte_pairs import widens_weights
from crosstune.graph.mixer import ladder
from crosstune.graph.network import Network
from crosstune.kernel.dots import best_dot
from crosstune.measure.host import full_target_of
from crosstune.records.types import Device
from crosstune.runtime.manifest import Accuracy
from crosstune.sites.placement import Placement
from crosstune.sizes import value_at
from crosstune.tuning import calibration, mixing
from crosstune.tuning.artifact_builder import ArtifactBuilder, Check
from crosstune.tuning.banding import with_fastest_bands
from crosstune.tuning.drafts import Drafts
from crosstune.tuning.first_choices import FirstChoices
from crosstune.tuning.mix_trials import MixTrials
from crosstune.tuning.settings import Settings
from crosstune.tuning.variants import Opened

# Shares of the budget: for the reference's runs on further kinds of input, and for choosing
# bands, or precisions where the fastest will not do.
_CHECKING_SHARE, _CHOOSING_SHARE = 0.02, 0.25


class Preparation:
    """Making one refuses options that cannot be met, before any slow step."""

    builder, context = ArtifactBuilder, None

    def __init__(
        self, opened: Sequence[Opened], settings: Settings, place: Placement, threads: int
    ) -> None:
        """`threads` are the reference's."""
        self._settings, self._place, self._threads = settings, place, threads
        self._given: dict[Source, list[Feed]] = {source: [] for source, _ in opened}
        for source, inputs in opened:
            self._given[source] += [] if inputs is None else [inputs]
        sources = list(self._given)
        self.wanted = wanted_accuracy(settings, sources[0], place)
        self._feeds = calibration.read_feeds(settings.calibrate, sources)

    def checks(
        self, drafts: Drafts, first: FirstChoices, on_choosing: Callable[[], None]
    ) -> list[Check]:
        """One for each set of shapes. With ranges, those at other sizes follow."""
        wanted, seed, checks = self.wanted, self._settings.seed, []
        seconds = self._settings.budget_s / len(self._given)
        for (source, given), feeds in zip(self._given.items(), self._feeds, strict=True):
            mixer = import_mixer(source, self._place.device)
            variant = Variant(source, mixer.plain, sample_inputs(source, seed))
            mixer = with_fastest_bands(mixer, variant, first, drafts, _CHOOSING_SHARE * seconds)
            variant, timed = variant._replace(network=mixer.plain), first.latencies_s
            if wanted.max_error is None:
                _warn_of_large_weights(variant.network, self._place.device)
                cases = self._cases(source, given, _CHECKING_SHARE * seconds)
            else:
                choosing, cases = calibration.split(source, feeds, given, seed, self._threads)
                if self._place.machine and len(ladder(self._place.device, wanted.precision)) > 1:
                    on_choosing()
                    trials = MixTrials(variant, mixer, wanted.precision, choosing, drafts, timed)
                    mix = mixing.choose(trials, wanted.max_error, _CHOOSING_SHARE * seconds)
                    variant = variant._replace(network=mixer(mix))
                else:
                    variant = variant._replace(network=mixer.uniform(wanted.precision))
            checks.append(Check(variant, source, cases))
            if source.ranges and self._place.machine:
                flops = partial(value_at, sum(call.kernel.flops for call in variant.network.calls))
                real = next(iter([*given, *feeds]), None)
                others = cases_at_other_sizes(source, flops, real, seed, self._threads)
                checks += [Check(variant, *pair, is_extra=True) for pair in others]
        return checks

    def _cases(self, source: Source, given: Sequence[Feed], seconds: float) -> Cases:
        if given:
            return given_cases(source, given, self._threads)
        kinds = len(KINDS) if source.precision == "float32" else ORDINARY_KINDS
        seconds *= self._place.machine is not None
        return generated_cases(source, self._settings.seed, self._threads, seconds, kinds)


def wanted_accuracy(settings: Settings, source: Source, place: Placement) -> Accuracy:
    precision = lowest_precision(source, place.device, settings.precision)
    if source.precision == "bfloat16" and not place.is_local:
        raise UsageError("A bfloat16 file cannot be checked on another machine. Leave --on out.")
    is_bounded = source.precision != "int8" and {precision, source.precision} != {"float32"}
    if not is_bounded and (settings.max_error is not None or settings.calibrate is not None):
        raise UsageError(
            "--max-error and --calibrate are for a float model that is run below float32. Add "
            "--precision, or leave them out."
        )
    if is_bounded and precision == "int8" and not place.machine:
        raise UsageError(
            "Quantising has to run the model, and nothing at hand can run "
            f"{full_target_of(place.device)} code. Name a machine that can with --on."
        )
    if lack := _lack(place.device, precision, asked=settings.precision is not None):
        warnings.warn(lack, stacklevel=1)
    bound = float(settings.max_error or usual_max_error(precision))
    return Accuracy(precision, bound if is_bounded else None)


def _warn_of_large_weights(network: Network, device: Device) -> None:
    if count := sum(widens_weights(call.kernel) for call in network.calls):
        warnings.warn(
            f"{full_target_of(device)} has no dot product for int8, and in {count} of the layers "
            "the next best instruction could saturate, as ONNX Runtime lets it. Those are exact, "
            "but slower. For more speed, quantise with reduce_range, or tune the float32 model "
            "with --precision int8.",
            stacklevel=1,
        )


def _lack(device: Device, precision: str, asked: bool) -> str | None:
    """Why a CPU has nothing to gain from the precision, if so."""
    dot = best_dot(precision, device.isa, device.extensions)
    cpu = f"{device.name}, as {full_target_of(device)},"
    if device.kind != "gpu" and dot is None and asked:
        return f"{cpu} has nothing to gain from {precision}. Every layer stays in float32."
    if device.kind != "gpu" and dot and dot.cost >= dot.depth > 1:
        return f"{cpu} has no dot product for int8, so it gains little but smaller weights."
    return None
