"""Checks a language model that was tuned earlier against its source."""

from __future__ import annotations

from crosstune.check.language.divergence import judge
from crosstune.check.language.reference import LanguageReference
from crosstune.check.language.scripts import scripts_for
from crosstune.errors import MismatchError
from crosstune.frontend.decoder.finding import find_language_model
from crosstune.measure.agent import run_once
from crosstune.runtime.model import Model


def judge_loaded(
    model: Model, against: str, max_error: float | None
) -> tuple[str, float | None, str]:
    """Whose logits it matched, to what divergence, and whether that was on real text."""
    about, kernels = model.manifest["decoder"], model.manifest["kernels"]
    names = [[x["name"] for x in about[side]] for side in ("inputs", "outputs")]
    source = find_language_model(against)
    if not source or list(map(list, source.interface)) != names:
        raise MismatchError(f"{against} has other inputs or outputs")
    calls = model.manifest["variants"][0]["calls"]
    flops = sum(kernels[call["kernel"]]["kernel"]["flops"] for call in calls)
    scripts = scripts_for(source.folder.tokenizer, None, about, flops, 0)
    reference = LanguageReference(source, about, model.threads)
    cases = reference.cases(scripts.checking)
    every = [*cases.cases, *reference.late_cases(scripts.checking[0], flops)]
    del reference
    error = judge(every, names[1], lambda feeds: (run_once(model, x) for x in feeds), max_error)
    return cases.by, error, "real" if scripts.is_real else "generated"
