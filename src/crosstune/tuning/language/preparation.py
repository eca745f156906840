"""From a language model to what is tuned: its step in the chosen precisions, and its check."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

from crosstune.check.cases import Cases
from crosstune.check.language.divergence import AS_IT_IS, USUAL_BOUNDS
from crosstune.check.language.reference import LanguageReference
from crosstune.check.language.scripts import scripts_for
from crosstune.compiler.assemble import Variant
from crosstune.errors import UsageError
from crosstune.frontend.decoder.finding import LanguageModel
from crosstune.frontend.decoder.importer import file_precision, import_decoder
from crosstune.frontend.refusal import Unsupported
from crosstune.graph.decoder.mixer import LADDER, DecoderMixer
from crosstune.graph.network import Network
from crosstune.runtime.manifest import Accuracy
from crosstune.sites.placement import Placement
from crosstune.tuning import mixing
from crosstune.tuning.artifact_builder import Check
from crosstune.tuning.drafts import Drafts
from crosstune.tuning.first_choices import FirstChoices
from crosstune.tuning.language.builder import LanguageBuilder
from crosstune.tuning.language.trials import DivergenceTrials
from crosstune.tuning.settings import Settings

_CHOOSING_SHARE = 0.25  # Of the budget, where the lowest precision will not do.
_MARGIN = 0.85  # Of the bound, which has to hold on other text as well.


class LanguagePreparation:
    """Making one imports the model, and refuses options that cannot be met."""

    builder = LanguageBuilder

    def __init__(
        self, model: LanguageModel, settings: Settings, place: Placement, threads: int
    ) -> None:
        """`threads` are the reference's."""
        self._model, self._settings, self._place, self._threads = model, settings, place, threads
        own, self._lowest = file_precision(model), settings.precision or "float32"
        if own == "bfloat16":
            raise Unsupported(f"{model.name}: it cannot keep a cache, because it is in bfloat16.")
        self.wanted = _wanted_accuracy(settings, own)
        self._text = _text_of(settings.calibrate, model)
        if not settings.error_share:
            self._lowest = "float32"
        is_wide = (
            not settings.error_share
            or self.wanted.max_error is None
            or place.device.isa == "x86-64-v2"
        )
        cache_type, rounds = "float32" if is_wide else "float16", self._lowest.startswith("int")
        self._imported = [import_decoder(model, settings.context, cache_type, rounds)]
        self.context: int = self._imported[0].description["context"]
        if own.startswith("int") and settings.precision not in (None, own):
            warnings.warn(f"The layers that {model.name} has quantised stay so.", stacklevel=1)

    def checks(
        self, drafts: Drafts, first: FirstChoices, on_choosing: Callable[[], None]
    ) -> list[Check]:
        (source, graph, about), model = self._imported.pop(), self._model
        mixer, tokenizer = DecoderMixer(graph, self._place.device), model.folder.tokenizer
        scripts = scripts_for(tokenizer, self._text, about, mixer.flops, self._settings.seed)
        reference, runs = LanguageReference(model, about, self._threads), self._place.machine
        reference.require_as_pytorch()
        cases = reference.cases(scripts.checking[None if runs else -1 :])
        late = reference.late_cases(scripts.checking[0], mixer.flops) if runs else []
        batch = reference.batch_case(scripts.checking[-1])
        cases = Cases([*cases.cases, batch, *late], cases.blind_spot, 0)
        chooses = runs and mixer.groups and self._lowest != "float32" and not cases.blind_spot
        choosing = reference.cases(scripts.choosing).cases if chooses else ()
        del reference
        samples = {x.name: np.zeros(x.shape, x.dtype) for x in source.inputs if len(x.shape) == 1}
        variant = Variant(source, Network((), ()), samples, about)
        mix = dict.fromkeys(mixer.groups, self._lowest)
        if chooses and self.wanted.max_error:
            on_choosing()
            trials = DivergenceTrials(variant, mixer, self._lowest, choosing, drafts)
            if scripts.is_real:  # Random tokens would scale the weights for inputs that never come.
                trials.calibrate()
            aim = _MARGIN * self.wanted.max_error * self._settings.error_share
            bound = math.sqrt(aim) / mixing.MARGIN
            mix = dict(mixing.choose(trials, bound, _CHOOSING_SHARE * self._settings.budget_s))
        variant = variant._replace(network=mixer(mix))
        if tokenizer:
            about = about | {"chat": model.folder.chat()}
            variant = variant._replace(decoder=about, tokenizer=tokenizer.to_str())
        return [Check(variant, source, cases)]


def _wanted_accuracy(settings: Settings, own: str) -> Accuracy:
    asked = settings.precision
    if asked not in (None, *LADDER):
        raise UsageError(f"A language model's precision is one of {', '.join(LADDER)}: {asked!r}.")
    bounds = [USUAL_BOUNDS[asked]] if asked in USUAL_BOUNDS else []
    bounds += [AS_IT_IS] * (own != "float32")
    if not bounds and (settings.max_error is not None or settings.calibrate is not None):
        raise UsageError(
            "--max-error and --calibrate are for a model that is run below float32. Add "
            "--precision, or leave them out."
        )
    lowest = min((x for x in (asked, own) if x in LADDER), key=LADDER.index, default="float32")
    return Accuracy(lowest, float(settings.max_error or max(bounds)) if bounds else None)


def _text_of(calibrate: object, model: LanguageModel) -> str | None:
    if calibrate is None:
        return None
    if not model.folder.tokenizer:
        raise UsageError(f"{model.name} has no tokenizer.json beside it to read --calibrate with.")
    if not isinstance(calibrate, str | os.PathLike):
        raise UsageError("A language model is calibrated on text. Name a file of it.")
    try:
        return Path(calibrate).read_text("utf-8-sig") or " "
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", "it is not UTF-8")
        raise UsageError(f"{calibrate}: it cannot be read ({reason}). Name a text file.") from None
