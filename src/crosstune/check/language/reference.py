"""ONNX Runtime's logits for a language model, with the past handed from run to run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from crosstune.arrays import Array
from crosstune.check.cases import Case, Cases
from crosstune.check.comparison import difference
from crosstune.check.language.scripts import in_whole_steps
from crosstune.check.reference import RUNTIME, Expected
from crosstune.errors import MismatchError, ModelError
from crosstune.frontend.decoder.finding import LanguageModel
from crosstune.frontend.decoder.interface import LOGITS, MASK, POSITIONS, TOKENS
from crosstune.frontend.decoder.recorded import recorded_runs
from crosstune.measure.language import LATE, Script, late_feed
from crosstune.runtime.parts import brief
from crosstune.runtime.without_telemetry import onnxruntime

SCRIPT, BATCH, AT_THE_END = "a sequence", "a batch with a past", "the end of its context"
_BATCH_TOKENS, _PADDING = 24, 3
_LATE_TOKENS, _LATE_BYTES = 8, 1 << 30


class LanguageReference:
    """It makes no copy of the weights, unless they are quantised."""

    def __init__(self, model: LanguageModel, about: Mapping[str, Any], threads: int) -> None:
        self._model, self._about, options = model, about, onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_mem_pattern = options.enable_cpu_mem_arena = False
        if model.is_export:
            options.add_session_config_entry("session.disable_prepacking", "1")
        self._options, self._session = options, None

    def _run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        try:
            self._session = session = self._session or onnxruntime.InferenceSession(
                self._model.path, self._options, ["CPUExecutionProvider"]
            )
            return dict(zip(self._model.interface.outputs, session.run(None, feed), strict=True))
        except Exception as error:  # Its exceptions have no common base.
            raise ModelError(
                f"{self._model.name}: ONNX Runtime cannot run it, so no result could be checked "
                f"({brief(error)}). Export the model again."
            ) from error

    def require_as_pytorch(self) -> None:
        """An export has to give what PyTorch gave, wherever that lies within the context."""
        runs = recorded_runs(self._model.path, self._about["context"])
        for feed, logits in runs if self._model.is_export else ():
            if fault := difference(LOGITS, self._run(feed)[LOGITS], logits, "PyTorch"):
                raise MismatchError(
                    f"{self._model.name}: in its ONNX export, at a length of "
                    f"{feed[MASK].shape[1]}, {fault}."
                )

    def _feed(self, tokens: Array, mask: Array, before: Mapping[str, Array]) -> dict[str, Array]:
        """`before` has the last run's outputs, if there was one."""
        places = np.maximum(np.cumsum(mask, 1) - 1, 0)[:, -tokens.shape[1] :]
        known, feed = {TOKENS: tokens, MASK: mask, POSITIONS: places}, {}
        for spec in self._about["inputs"]:
            name, shape = spec["name"], spec["shape"]
            if (
                value := known.get(name, before.get(self._about["presents"].get(name, "")))
            ) is None:
                value = np.empty((len(tokens), shape[1], 0, shape[3]))
            feed[name] = value.astype(spec["dtype"], order="C", copy=False)
        return feed

    def _logits(self, script: Script) -> Array:
        rows, start, before = [], 0, dict[str, Array]()
        for stop in in_whole_steps(script).stops:
            mask = np.ones((1, stop), int)
            before = self._run(self._feed(script.tokens[None, start:stop], mask, before))
            own = script.wanted[(script.wanted >= start) & (script.wanted < stop)]
            rows.append(before.pop(LOGITS)[0, own - start].astype(np.float32))
            start = stop
        return np.concatenate(rows)

    def cases(self, scripts: Sequence[Script]) -> Cases:
        found = [Case(SCRIPT, x._asdict(), Expected([self._logits(x)], RUNTIME)) for x in scripts]
        is_finite = all(np.isfinite(x.expected.outputs[0]).any() for x in found)
        return Cases(found, None if is_finite else "its logits are not finite", 0)

    def late_cases(self, script: Script, flops: int) -> list[Case]:
        """Returns a case at the end of the context, unless the script reaches that itself.

        Reading that many tokens would take a large model minutes, so the past of a few is repeated.
        It may take a gigabyte, or a quarter of what the weights take in float32 if that is more.
        """
        shapes = [x["shape"] for x in self._about["inputs"] if len(x["shape"]) == 4]
        token_bytes = sum(4 * heads * depth for _, heads, _, depth in shapes)
        length = min(self._about["context"], max(_LATE_BYTES, flops // 2) // token_bytes)
        if length <= len(script.tokens):
            return []
        early, late = script.tokens[None, :_BATCH_TOKENS], script.tokens[None, -_LATE_TOKENS:]
        before = self._run(self._feed(early, np.ones_like(early), {}))
        feed = self._feed(late, np.ones((1, length), int), before)
        feed[LATE] = np.array([length - late.shape[1]])
        return [Case(AT_THE_END, feed, Expected([self._run(late_feed(feed))[LOGITS]], RUNTIME))]

    def batch_case(self, script: Script) -> Case:
        """For `run`. Its second row is padded, if the model takes that."""
        tokens, feeds = script.tokens[None, : 2 * _BATCH_TOKENS], []
        half, pads = tokens.shape[1] // 2, self._about["takes_padding"]
        for padding in (0, min(_PADDING, half - 1) * pads):
            mask = np.arange(tokens.shape[1])[None] >= padding
            before = self._run(self._feed(tokens[:, :half], mask[:, :half], {}))
            feeds.append(self._feed(tokens[:, half:], mask, before))
        feed = {name: np.concatenate([x[name] for x in feeds]) for name in feeds[0]}
        outputs = zip(*(self._run(x).values() for x in feeds), strict=True)
        return Case(BATCH, feed, Expected(list(map(np.concatenate, outputs)), RUNTIME))
