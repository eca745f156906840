"""Judges a language model's logits: each one in float32, and else by their distributions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from crosstune.arrays import Array
from crosstune.check.accuracy import OverBound
from crosstune.check.cases import Case
from crosstune.check.comparison import difference
from crosstune.check.language.reference import AT_THE_END, BATCH, SCRIPT
from crosstune.check.language.scripts import in_whole_steps
from crosstune.check.reference import RUNTIME, Feed
from crosstune.errors import MismatchError
from crosstune.measure.agent import ModelRun
from crosstune.measure.language import Script

USUAL_BOUNDS = {"int4": 0.25, "int8": 0.01, "bfloat16": 0.005}
AS_IT_IS = 0.02  # For a file that is narrow already, which ONNX Runtime rounds in its own way.

# Times the bound, for the mean of just a few tokens. A past that repeats itself is like no text,
# and quantised weights lose about three times as much on it.
_FEW_TOKENS = {BATCH: 5, AT_THE_END: 15}
_BETWEEN_CALLS = 0.25  # For one token. Sums in another order flip some roundings, and no more.
_ROWS_AT_ONCE = 8


def divergences(ours: Array, theirs: Array) -> Array:
    """Kullback and Leibler's for each row, in nats, of our distribution from theirs."""
    if ours.shape != theirs.shape:
        return np.array([np.inf])
    ours, theirs, found = *(x.reshape(-1, x.shape[-1]) for x in (ours, theirs)), []
    with np.errstate(all="ignore"):
        for start in range(0, len(ours), _ROWS_AT_ONCE):
            q, p = (_log_softmax(x[start : start + _ROWS_AT_ONCE]) for x in (ours, theirs))
            found.append(np.sum(np.exp(p) * (p - q), 1, where=p != -np.inf))
    return np.asarray(np.nan_to_num(np.concatenate(found), nan=np.inf, posinf=np.inf).clip(0))


def _log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(1, keepdims=True)))


def outputs_of(run: ModelRun) -> Sequence[Array]:
    if run.fault:
        raise MismatchError(f"it fails on tokens that {RUNTIME} accepts ({run.fault.rstrip('.')})")
    return run.outputs


def judge(
    cases: Sequence[Case],
    names: Sequence[str],
    run: Callable[[Sequence[Feed]], Iterable[ModelRun]],
    max_error: float | None,
) -> float | None:
    """The mean divergence, if there is a bound. `names` are those of the outputs of `run`."""
    again = in_whole_steps(Script(**cases[0].inputs))._asdict()
    feeds = [again] * (max_error is not None) + [case.inputs for case in cases]
    results, found = map(outputs_of, run(feeds)), []
    whole = next(results)[0] if max_error is not None else None
    for case, outputs in zip(cases, results, strict=True):
        own, expected = list(names) if case.kind == BATCH else ["logits"], case.expected.outputs
        if max_error is None:
            for name, ours, theirs in zip(own, outputs, expected, strict=True):
                if fault := difference(name, ours, theirs, RUNTIME):
                    raise MismatchError(f"on {case.kind}, {fault}")
            continue
        gap = divergences(outputs[0], whole).max() if case is cases[0] and whole is not None else 0
        if gap > max(_BETWEEN_CALLS, max_error):
            raise MismatchError(f"it diverges by {gap:.2g} between calls of different lengths")
        errors = divergences(*(x[own.index("logits")] for x in (outputs, expected)))
        if case.kind == SCRIPT:
            found.append(errors)
        elif errors.mean() > _FEW_TOKENS[case.kind] * max(max_error, AS_IT_IS):
            raise OverBound(f"on {case.kind}, it diverges from {RUNTIME} by {errors.mean():.2g}")
    if max_error is None:
        return None
    if (mean := float(np.concatenate(found).mean())) > max_error:
        raise OverBound(
            f"its next token's distribution diverges from {RUNTIME}'s by {mean:.2g}, and the bound "
            f"is {max_error:g}"
        )
    return mean
