"""The Mamba cost model, built from the published description of TCL (arXiv 2604.12891).

    device, kernel, derived, primitive 1 ... primitive n ─▶ block ─▶ mean ─┐
                    └──────────────────────────────────────────────────────┴▶ head ─▶ score

The block is a selective state-space layer. With width E and N states per channel:

    u, z    = split(W_in x)
    u       = SiLU(causal depthwise conv(u))                      4 taps
    q, B, C = split(W_x u)
    delta   = softplus(W_d q + b)                                 starts in [0.001, 0.1]
    h_t     = exp(delta_t * A) * h_(t-1) + delta_t * B_t * u_t    A = -exp(a), starts at -(1..N)
    out_t   = W_out((C_t . h_t + D * u_t) * SiLU(z_t))

Every step is causal and padding comes last, so padding cannot change a score.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import layer_norm, pad, silu, softplus

from crosstune.learn import features
from crosstune.learn.lists import ListSampler
from crosstune.learn.losses import Loss, squared_pairwise
from crosstune.learn.training import Adam, Dense, one_thread, uniform
from crosstune.records.types import Features, Record

_TAPS = 4
_DELTA_RANK = 4
_CONTEXT_ROWS = 3
_SCORE_BATCH = 128  # Keeps the scan's states within the L2 cache.


def selective_scan(u: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """`C_t . h_t` for every t, where `h_t = exp(delta_t * A) * h_(t-1) + delta_t * B_t * u_t`.

    `u`, `delta` and the result are [time, batch, E], `a` is [N, E], and `b` and `c` are
    [time, batch, N].
    """
    state = u.new_zeros(u.shape[1], *a.shape)
    outputs = []
    steps = (delta[:, :, None], (delta * u)[:, :, None], b[..., None], c[..., None])
    for delta_t, input_t, b_t, c_t in zip(*(part.unbind() for part in steps), strict=True):
        state = torch.addcmul(b_t * input_t, torch.exp(delta_t * a), state)
        outputs.append((c_t * state).sum(1))
    return torch.stack(outputs)


class MambaBlock(nn.Module):
    """The residual selective state-space layer, on [time, batch, width]."""

    def __init__(self, generator: torch.Generator, width: int, states: int) -> None:
        super().__init__()
        self.w_u = Dense(generator, width, width)
        self.w_z = Dense(generator, width, width)
        self.taps = uniform(generator, 0.5, _TAPS, width)
        self.w_x = Dense(generator, width, _DELTA_RANK + 2 * states)
        self.w_d = Dense(generator, _DELTA_RANK, width)
        delta = torch.empty(width).uniform_(math.log(1e-3), math.log(0.1), generator=generator)
        self.w_d.bias = nn.Parameter(delta.exp().expm1().log())  # The inverse of softplus.
        self.a = nn.Parameter(torch.arange(1.0, states + 1).log().repeat_interleave(width))
        self.d = nn.Parameter(torch.ones(width))
        self.w_out = Dense(generator, width, width)
        self._states = states

    def forward(self, x: Tensor) -> Tensor:
        normal = layer_norm(x, x.shape[-1:])
        past = pad(self.w_u(normal), (0, 0, 0, 0, _TAPS - 1, 0))
        u = past[: len(x)] * self.taps[0]
        for tap in range(1, _TAPS):
            u = torch.addcmul(u, past[tap : tap + len(x)], self.taps[tap])
        u = silu(u)
        q, b, c = self.w_x(u).split([_DELTA_RANK, self._states, self._states], dim=-1)
        a = -self.a.exp().view(self._states, -1)
        y = torch.addcmul(selective_scan(u, softplus(self.w_d(q)), a, b, c), self.d, u)
        out: Tensor = self.w_out(y * silu(self.w_z(normal)))
        return x + out


class MambaNetwork(nn.Module):
    """Maps an encoded batch to one number per candidate, which is 0 until it is trained."""

    def __init__(self, generator: torch.Generator, width: int, states: int) -> None:
        super().__init__()
        self.embed_device = Dense(generator, features.DEVICE_WIDTH, width, gain=0.5)
        self.embed_kernel = Dense(generator, features.KERNEL_WIDTH, width, gain=0.5)
        self.embed_derived = nn.Parameter(torch.zeros(0, features.DERIVED_WIDTH, 2 * width))
        self.mix_derived = Dense(generator, 2 * width, width)
        self.embed_primitive = Dense(generator, features.PRIMITIVE_WIDTH, width)
        self.block = MambaBlock(generator, width, states)
        self.head = Dense(generator, 2 * width, 2 * width)
        self.output = Dense(generator, 2 * width, 1, gain=0.0)

    def grow(self, slots: int) -> None:
        """Make room for new derived features. Their weights start at 0 and change no score."""
        if missing := slots - len(self.embed_derived):
            grown = pad(self.embed_derived.detach(), (0, 0, 0, 0, 0, missing))
            self.embed_derived = nn.Parameter(grown)

    def forward(self, batch: features.Batch) -> Tensor:
        device = self.embed_device(torch.from_numpy(batch.device))
        kernel = self.embed_kernel(torch.from_numpy(batch.kernel))
        quantities = torch.from_numpy(batch.derived).flatten(1) @ self.embed_derived.flatten(0, 1)
        derived = self.mix_derived(silu(quantities + torch.cat([device, kernel], dim=1)))
        primitives = silu(self.embed_primitive(torch.from_numpy(batch.primitives).transpose(0, 1)))
        rows = self.block(torch.cat([torch.stack([device, kernel, derived]), primitives]))

        lengths = torch.from_numpy(batch.lengths) + _CONTEXT_ROWS
        shares = (torch.arange(len(rows))[:, None] < lengths) / lengths
        pooled = (rows * shares[..., None]).sum(0)
        scores: Tensor = self.output(silu(self.head(torch.cat([pooled, derived], dim=1))))
        return scores[:, 0]


class MambaCostModel:
    """Scores a candidate by its log speed, up to a constant per kernel and device.

    With `use_estimate`, the network learns a correction to `-log(estimate_us)`, so it ranks by
    that derived feature before it has seen a record. All of a kernel's candidates should then
    carry the estimate, or none. Without the option, the estimate is an input like any other.
    """

    def __init__(
        self,
        seed: int = 0,
        *,
        use_estimate: bool = True,
        loss: Loss = squared_pairwise,
        width: int = 32,
        states: int = 4,
        learning_rate: float = 3e-3,
    ) -> None:
        rng = np.random.default_rng(seed)
        generator = torch.Generator().manual_seed(int(rng.integers(2**63)))
        with one_thread():
            self.network = MambaNetwork(generator, width, states)
        self.slots = features.Slots()
        # The arguments that its scores depend on, which a weights file has to keep.
        self.settings = {"use_estimate": use_estimate, "width": width, "states": states}
        self._use_estimate = use_estimate
        self._loss = loss
        self._sampler = ListSampler(rng, lists=4, items=16)
        self._optimiser = Adam(self.network, learning_rate, weight_decay=0.05)

    def score(self, candidates: Sequence[Features]) -> NDArray[np.float32]:
        scores = np.empty(len(candidates), np.float32)
        with one_thread(), torch.inference_mode():
            for start in range(0, len(candidates), _SCORE_BATCH):
                part = slice(start, start + _SCORE_BATCH)
                scores[part] = self._forward(candidates[part]).numpy()
        return scores

    def fit(self, records: Sequence[Record], steps: int) -> None:
        with one_thread(), torch.enable_grad():
            for lists in self._sampler.draw(records, steps):
                self.slots.extend(sorted({name for c in lists.candidates for name in c.derived}))
                self.network.grow(len(self.slots))
                mask = torch.from_numpy(lists.mask)
                flat = self._forward(lists.candidates)
                scores = flat.new_zeros(mask.shape).masked_scatter(mask, flat)
                self._optimiser.step(self._loss(scores, torch.from_numpy(lists.labels), mask))

    def _forward(self, candidates: Sequence[Features]) -> Tensor:
        scores: Tensor = self.network(features.encode(candidates, self.slots))
        if not self._use_estimate:
            return scores
        estimates_us = torch.tensor([float(c.derived.get("estimate_us", 1)) for c in candidates])
        return scores - estimates_us.nan_to_num(1.0).clamp(1e-6, 1e12).log()
