"""The Mamba cost model, built from the published description of TCL (arXiv 2604.12891).

    device, kernel, derived, primitives ─▶ block ─▶ mean ─┐
                    └─────────────────────────────────────┴▶ head ─▶ score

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
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, pad, silu, softplus

from crosstune.learn.layers import Dense, uniform
from crosstune.learn.models.context import SUMMARY_WIDTH, ContextTrunk
from crosstune.learn.models.neural import Head, NeuralCostModel, Recipe, ScoreNet, TrunkOutput
from crosstune.records.types import Features

_WIDTH = 32
_STATES = 4
_HEAD_WIDTH = 64
_TAPS = 4
_DELTA_RANK = 4


class _Recurrence(torch.autograd.Function):
    """`h_t = decay_t * h_(t-1) + x_t`. Autograd would spend longer recording it than running it."""

    @staticmethod
    def forward(context: Any, decay: Tensor, x: Tensor) -> Tensor:
        h = x.clone()
        states, decays = h.unbind(), decay.unbind()
        for t in range(1, len(h)):
            states[t].addcmul_(decays[t], states[t - 1])
        context.save_for_backward(decay, h)
        return h

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        (decay, h), by_x = context.saved_tensors, gradients[0].clone()
        later, decays = by_x.unbind(), decay.unbind()
        for t in range(len(h) - 1, 0, -1):
            later[t - 1].addcmul_(decays[t], later[t])
        by_decay = torch.empty_like(h)
        by_decay[0] = 0
        torch.mul(by_x[1:], h[:-1], out=by_decay[1:])
        return by_decay, by_x


def selective_scan(u: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """`C_t . h_t` for every t, where `h_t = exp(delta_t * A) * h_(t-1) + delta_t * B_t * u_t`.

    `u`, `delta` and the result are [time, batch, E], `a` is [N, E], and `b` and `c` are
    [time, batch, N].
    """
    decay = torch.exp(delta[:, :, None] * a)
    inputs = (delta * u)[:, :, None] * b[..., None]
    states: Tensor = _Recurrence.apply(decay, inputs)  # type: ignore[no-untyped-call]
    return (states * c[..., None]).sum(2)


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


class MambaTrunk(ContextTrunk):
    linked = ("mix_first", "mix_second", "derived_token")

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__(generator, _WIDTH)
        self.block = MambaBlock(generator, _WIDTH, _STATES)

    def forward(self, candidates: Sequence[Features]) -> TrunkOutput:
        rows, present, summary = self.sequences(candidates)
        shares = (present / present.sum(1, keepdim=True)).T
        pooled = (self.block(rows.transpose(0, 1).contiguous()) * shares[..., None]).sum(0)
        return TrunkOutput.pooled(torch.cat([pooled, summary], dim=1))


def _network(generator: torch.Generator) -> ScoreNet:
    head = Head(generator, (_WIDTH + SUMMARY_WIDTH, _HEAD_WIDTH), silu, gain=0.0)
    return ScoreNet(MambaTrunk(generator), head)


def mamba(seed: int = 0, *, use_estimate: bool = True) -> NeuralCostModel:
    """It scores a candidate by its log speed, up to a constant per kernel and device."""
    return NeuralCostModel("mamba", _network, Recipe(), seed, use_estimate=use_estimate)
