"""Builds a language model's artifact, and checks and times its sequences."""

from __future__ import annotations

from typing import IO

from crosstune.check.language.divergence import judge
from crosstune.tuning.artifact_builder import ArtifactBuilder, CheckedModel

_TIMING_S = 1.5


class LanguageBuilder(ArtifactBuilder):
    def _check(self, draft: IO[bytes], by: str | None, timed: bool) -> CheckedModel:
        ((variant, source, cases, _),), found = self.checks, self.wanted
        assert variant.decoder
        names = [spec["name"] for spec in variant.decoder["outputs"]]
        remedy = (
            "Raise --max-error or --precision." if found.max_error else "Run it in ONNX Runtime."
        )
        if not cases.blind_spot:
            with self._refusing(source, remedy):
                error = judge(
                    cases.cases, names, lambda x: self.drafts.run(draft, x)[1], found.max_error
                )
            if error is not None:
                on = "real" if variant.tokenizer else "generated"
                found = found._replace(error=error, error_inputs=on)
        if not (timed and self.drafts.place.real):
            return CheckedModel(by, found)
        (run,) = self.drafts.run(draft, [{}], _TIMING_S)[1]
        assert run.rates
        return CheckedModel(by, found, None, 1 / run.rates.tokens_per_s, run.rates)
