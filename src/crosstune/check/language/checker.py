"""The `Checker` of a language model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from crosstune.check.accuracy import Outputs
from crosstune.check.cases import Case, Cases
from crosstune.check.checker import Runner, Verdict, bounded_verdict
from crosstune.check.language.divergence import divergences, judge
from crosstune.check.language.reference import LanguageReference
from crosstune.check.language.scripts import scripts_for
from crosstune.frontend.decoder.finding import LanguageModel

_AIM = 0.85  # Of the bound on the divergence, which has to hold on other text as well.


class LanguageChecker:
    """Checks sequences, a batch with a past, and the end of the context."""

    def __init__(
        self,
        model: LanguageModel,
        about: dict[str, Any],
        flops: int,
        max_error: float | None,
        threads: int,
        *,
        text: str | None = None,
        seed: int = 0,
        runs: bool = True,
    ) -> None:
        """`about` is the manifest's description of the model, and `flops` are those of one token.

        If nothing `runs` the built model, only the export is checked.
        """
        self._names, self._max_error = [spec["name"] for spec in about["outputs"]], max_error
        self._scripts = scripts = scripts_for(model.folder.tokenizer, text, about, flops, seed)
        self._open_reference = partial(LanguageReference, model, about, threads)
        self.remedy = (
            "Raise --max-error or --precision." if max_error else "Run it in ONNX Runtime."
        )
        reference = self._open_reference()
        reference.require_as_pytorch()
        cases = reference.cases(scripts.checking if runs else scripts.checking[-1:])
        late = reference.late_cases(scripts.checking[0], flops) if runs else []
        every = [*cases.cases, reference.batch_case(scripts.checking[-1]), *late]
        self.cases = Cases(every, cases.blind_spot, 0, scripts.is_real)

    def judge(self, run: Runner, identity: object = None) -> Verdict:
        if self.cases.blind_spot:
            return Verdict(self.cases.by)
        error = judge(self.cases.cases, self._names, run, self._max_error)
        if error is None:
            return Verdict(self.cases.by)
        return bounded_verdict(self.cases.by, error, self.cases.are_real)

    def choosing(self) -> Cases:
        cases = self._open_reference().cases(self._scripts.choosing)
        return cases._replace(are_real=self._scripts.is_real)

    def held_back(self) -> Sequence[Cases]:
        """Returns none, since a large model takes long to build and to run on them."""
        return []

    def error(self, cases: Sequence[Case], outputs: Sequence[Outputs]) -> float:
        """Returns the root of the mean divergence."""
        pairs = zip(outputs, cases, strict=True)
        found = [divergences(ours[0], case.expected.outputs[0]) for ours, case in pairs]
        return math.sqrt(np.concatenate(found).mean())

    def aim(self, max_error: float, is_uncalibrated: bool) -> float:
        return math.sqrt(_AIM * max_error)
