"""Chooses whether a model's large maps run band by band, and how large the bands are.

What a band saves shows only between kernels, so whole builds race.
"""

from __future__ import annotations

import contextlib
import time

from crosstune.compiler.assemble import Variant
from crosstune.errors import CrosstuneError
from crosstune.graph.mixer import Mixer
from crosstune.records.types import Device
from crosstune.tuning.drafts import Build, Drafts
from crosstune.tuning.first_choices import FirstChoices

_LEAST_BAND_BYTES = 4 << 20
_RACE_S = 1.0
_CLEARLY_FASTER = 1.02


def usual_band_bytes(device: Device) -> int:
    return max(2 * device.threads * device.l2_bytes, _LEAST_BAND_BYTES)


def with_fastest_bands(
    mixer: Mixer, variant: Variant, first: FirstChoices, drafts: Drafts, seconds: float
) -> Mixer:
    """The usual size stands unless a race in that time shows otherwise."""
    usual, deadline = usual_band_bytes(drafts.place.device), time.monotonic() + seconds
    best = mixer.in_bands_of(usual)
    if not first.times:
        return best

    def build(own: Mixer) -> Build:
        return Build([variant._replace(network=own.plain)], first.leaders(own.plain.kernels))

    race_s = 0.0
    for rival in [
        x for x in dict.fromkeys([mixer, mixer.in_bands_of(usual // 4)]) if x is not best
    ]:
        if (start := time.monotonic()) + race_s > deadline or first.stopped():
            break
        # Made-up inputs may hold a bad index. Any other fault is the check's to report.
        with contextlib.suppress(CrosstuneError):
            if drafts.race(build(best), build(rival), [variant.samples], _RACE_S) > _CLEARLY_FASTER:
                best = rival
        race_s = time.monotonic() - start
    return best
