"""A trained Mamba model's scores, computed in NumPy.

Importing torch takes seconds, which a run that trains nothing can save. This follows
`context.py` and `mamba.py` step by step, and a test holds it to their scores.
"""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from crosstune.learn import features
from crosstune.learn.model import Floats
from crosstune.records.types import Features, Record

_BATCH = 128


def _silu(x: Floats) -> Floats:
    half = x / 2
    return cast(Floats, half + half * np.tanh(half))


class FrozenMamba:
    @staticmethod
    def reads(name: str, layout: Mapping[str, Any]) -> bool:
        """Says whether these are Mamba weights that read a device's speeds, and have one head."""
        is_mamba = name == "mamba" and "speeds" in layout
        return bool(is_mamba and layout["use_estimate"] and len(layout["heads"]) == 1)

    def __init__(self, layout: Mapping[str, Any], arrays: Mapping[str, NDArray[Any]]) -> None:
        self._weights = {name.removeprefix("network."): x for name, x in arrays.items()}
        self._slots = features.Slots(layout["trunk"]["derived_features"])
        self._bounds = layout["trunk"]["device_bounds"]
        self._pools = ThreadpoolController()

    def score(self, candidates: Sequence[Features]) -> Floats:
        with self._pools.limit(limits=1, user_api="blas"):  # Its threads would spin on.
            starts = range(0, len(candidates), _BATCH)
            parts = [self._scores(candidates[start : start + _BATCH]) for start in starts]
        return np.concatenate(parts) if parts else np.empty(0, np.float32)

    def fit(self, records: Sequence[Record], steps: int) -> None:
        """Learn nothing."""

    def _dense(self, name: str, x: Floats) -> Floats:
        weight, bias = self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]
        rows: Floats = x.reshape(-1, x.shape[-1]) @ weight.T + bias
        return rows.reshape(*x.shape[:-1], len(bias))

    def _scores(self, candidates: Sequence[Features]) -> Floats:
        rows, lengths, summary = self._sequences(candidates)
        shares = ((np.arange(len(rows))[:, None] < lengths) / lengths).astype(np.float32)
        pooled = (self._block(rows) * shares[..., None]).sum(0)
        hidden = _silu(self._dense("heads.shared.layers.0", np.hstack([pooled, summary])))
        return self._dense("heads.shared.output", hidden)[:, 0] - features.log_estimates(candidates)

    def _sequences(self, candidates: Sequence[Features]) -> tuple[Floats, NDArray[Any], Floats]:
        """The rows as [time, candidate, width], how many of them are not padding, and a summary."""
        batch = features.encode(candidates, self._slots, features.PATCH)
        weights = self._weights
        hidden, origin = weights["trunk.embed_derived"].shape[-1], weights["trunk.origin"]
        differences = features.device_differences(batch.device, origin, self._bounds)
        shift, first_scale, second_scale, device_token = np.hsplit(
            differences @ weights["trunk.embed_device"], [hidden, 2 * hidden, 3 * hidden]
        )
        kernel, kernel_token = np.hsplit(self._dense("trunk.embed_kernel", batch.kernel), [hidden])
        derived = batch.derived.reshape(len(candidates), -1)
        quantities = derived @ weights["trunk.embed_derived"].reshape(-1, hidden)
        summary = _silu(quantities + kernel + shift) * (1 + first_scale)
        mixed = _silu(self._dense("trunk.mix_first", summary)) * (1 + second_scale)
        summary = summary + self._dense("trunk.mix_second", mixed)

        tokens = [device_token, kernel_token, self._dense("trunk.derived_token", summary)]
        primitives = _silu(self._dense("trunk.embed_primitive", batch.primitives)).swapaxes(0, 1)
        return np.concatenate([tokens, primitives]), len(tokens) + batch.lengths, summary

    def _block(self, x: Floats) -> Floats:
        taps, a, d = (self._weights[f"trunk.block.{name}"] for name in ("taps", "a", "d"))
        centred = x - x.mean(-1, keepdims=True)
        normal = centred / np.sqrt(np.square(centred).mean(-1, keepdims=True) + 1e-5)
        past = np.pad(self._dense("trunk.block.w_u", normal), [(len(taps) - 1, 0), (0, 0), (0, 0)])
        u = _silu(cast(Floats, sum(past[at : at + len(x)] * tap for at, tap in enumerate(taps))))
        a = -np.exp(a).reshape(-1, 1, x.shape[-1])
        q, b, c = np.split(self._dense("trunk.block.w_x", u), [-2 * len(a), -len(a)], axis=-1)
        delta = self._dense("trunk.block.w_d", q)
        delta = np.maximum(delta, 0) + np.log1p(np.exp(-np.abs(delta)))  # softplus
        y, state = d * u, np.zeros((len(a), *x.shape[1:]), np.float32)
        for t, driven in enumerate(delta * u):
            state = np.exp(delta[t] * a) * state + driven * b[t].T[..., None]
            y[t] += (state * c[t].T[..., None]).sum(0)
        gate = _silu(self._dense("trunk.block.w_z", normal))
        return x + self._dense("trunk.block.w_out", y * gate)
