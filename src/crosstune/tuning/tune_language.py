"""Tunes a model with a cache, if it is a language model and nothing else is asked for."""

from __future__ import annotations

from crosstune.destination import Destination
from crosstune.errors import ModelError, UsageError
from crosstune.frontend.decoder.finding import find_language_model
from crosstune.frontend.refusal import Unsupported
from crosstune.sites.placement import Placement
from crosstune.tuning.budget import Budget
from crosstune.tuning.progress import Observer
from crosstune.tuning.result import TuneResult
from crosstune.tuning.settings import Settings, listed


def tune_language_model(
    spec: object,
    destination: Destination,
    place: Placement,
    settings: Settings,
    observer: Observer,
    budget: Budget,
) -> TuneResult | None:
    """None if it is to be tuned as any other model is."""
    is_asked = settings.context is not None or settings.precision == "int4"
    has_shapes = any(listed(settings.shapes)) or listed(settings.inputs)
    may_be = place.device.kind == "cpu" and not has_shapes and settings.example_inputs is None
    if not (model := find_language_model(spec) if may_be else None):
        if is_asked:
            raise UsageError(
                "--context and --precision int4 are for a causal language model on a CPU, with no "
                "--shape or --inputs. Name a repository or a folder of one, or an ONNX file that "
                "takes past keys and values."
            )
        return None
    from crosstune.records.store import Store
    from crosstune.tuning.run import TuningRun

    destination.refuse_if_same(model.path, "the model")
    model.folder.chat()  # A template that fails is refused now, before minutes are spent.
    try:
        run = TuningRun(model, destination, place, settings, observer, budget)
    except Unsupported as error:
        raise ModelError(f"{error} With --shape, it is tuned as any other model is.") from None
    with Store() as store:
        return run.run(store)
