"""From an opened model to what is tuned: its network in the chosen precisions, and its check."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial

from crosstune.check.accuracy import usual_max_error
from crosstune.check.bounded import BoundedCases
from crosstune.check.cases import GIVEN, TEXT, Cases, generated_cases, given_cases
from crosstune.check.inputs import KINDS, ORDINARY_KINDS, sample_inputs
from crosstune.check.reference import Feed
from crosstune.check.sizes import cases_at_other_sizes
from crosstune.compiler.assemble import Variant
from crosstune.errors import UsageError
from crosstune.frontend.importer import import_mixer, lowest_precision
from crosstune.frontend.ranges import Point
from crosstune.frontend.source import Source
from crosstune.graph.byte_pairs import widens_weights
from crosstune.graph.mixer import ladder
from crosstune.graph.network import Network
from crosstune.graph.precision import Precisions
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
# Shares of the bound. In int8, real data may have twice the error of generated inputs. And the
# final build adds in another order than a trial one, which flips some roundings.
_GENERATED_SHARE, _HELD_BACK_SHARE = 0.625, 0.95
_FEWEST_FOR_RANGES = 8  # Images or clips. The range of fewer would clip too much of the next one.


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
        checks: list[Check] = []
        seconds = self._settings.budget_s / len(self._given)
        for (source, given), feeds in zip(self._given.items(), self._feeds, strict=True):
            mixer = import_mixer(source, self._place.device)
            variant = Variant(source, mixer.plain, sample_inputs(source, self._settings.seed))
            mixer = with_fastest_bands(mixer, variant, first, drafts, _CHOOSING_SHARE * seconds)
            variant = variant._replace(network=mixer.plain)
            if self.wanted.max_error is None:
                _warn_of_large_weights(variant.network, self._place.device)
                sized = self._exact_cases(variant, given, _CHECKING_SHARE * seconds)
            else:
                inputs = BoundedCases(source, self._settings.seed, self._threads)
                if not self._settings.reached_from:
                    feeds, given = calibration.split(feeds, given)
                sized = self._held_back(variant, inputs, given)
                lowest = self.wanted.precision
                if self._place.machine and len(ladder(self._place.device, lowest)) > 1:
                    on_choosing()
                    choosing, timed = inputs.choosing(feeds), first.latencies_s
                    trials = MixTrials(variant, mixer, lowest, choosing, drafts, timed)
                    held_back = [cases for _, cases in sized]
                    mix = self._mix(trials, choosing, held_back, _CHOOSING_SHARE * seconds)
                    variant = variant._replace(network=mixer(mix))
                else:
                    variant = variant._replace(network=mixer.uniform(lowest))
            checks += [Check(variant, *pair, is_extra=n > 0) for n, pair in enumerate(sized)]
        return checks

    def _mix(
        self, trials: MixTrials, choosing: Cases, held_back: Sequence[Cases], seconds: float
    ) -> Precisions:
        """Returns the fastest precisions that keep the bound, on the held-back inputs too."""
        assert self.wanted.max_error
        bound = aim = self.wanted.max_error * self._settings.error_share
        if self.wanted.precision == "int8":
            kind = self._settings.reached_from or choosing.cases[0].kind
            if kind in (GIVEN, TEXT) and choosing.are_real:
                count = sum(_batch_size(case.inputs) for case in choosing.cases)
                trials.calibrate(choosing, kind == GIVEN and count >= _FEWEST_FOR_RANGES)
            else:
                aim *= _GENERATED_SHARE
        if not bound:
            return {}
        end = time.monotonic() + seconds
        while True:
            mix = mixing.choose(trials, aim, end - time.monotonic())
            if not trials.adopt(mix, held_back, _HELD_BACK_SHARE * bound):
                return mix

    def _held_back(
        self, variant: Variant, inputs: BoundedCases, real: Sequence[Feed]
    ) -> list[tuple[Source, Cases]]:
        """Returns the cases below float32, at the typical sizes and then at any others."""
        sized = [(variant.source, inputs.held_back(real))]
        if variant.source.ranges and self._place.machine:
            sized += inputs.at_other_sizes(real, _flops(variant))
        return sized

    def _exact_cases(
        self, variant: Variant, given: Sequence[Feed], seconds: float
    ) -> list[tuple[Source, Cases]]:
        """Returns the cases with no bound, at the typical sizes and then at any others."""
        source, seed = variant.source, self._settings.seed
        sized = [(source, self._cases(source, given, seconds))]
        if source.ranges and self._place.machine:
            real = next(iter(given), None)
            sized += cases_at_other_sizes(source, _flops(variant), real, seed, self._threads)
        return sized

    def _cases(self, source: Source, given: Sequence[Feed], seconds: float) -> Cases:
        if given:
            return given_cases(source, given, self._threads)
        kinds = len(KINDS) if source.precision == "float32" else ORDINARY_KINDS
        seconds *= self._place.machine is not None
        return generated_cases(source, self._settings.seed, self._threads, seconds, kinds)


def _batch_size(feed: Feed) -> int:
    return max((len(x) for x in feed.values() if x.ndim > 2), default=1)


def _flops(variant: Variant) -> Callable[[Point], int]:
    return partial(value_at, sum(call.kernel.flops for call in variant.network.calls))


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
