"""Layers whose first weights come from a given generator."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

TORCH_GAIN = 3**-0.5  # The gain with which a `Dense` starts as an `nn.Linear` does.


def uniform(generator: torch.Generator, bound: float, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound, generator=generator))


class Dense(nn.Module):
    """`nn.Linear`, but initialised from a given generator and not from the global one."""

    def __init__(
        self, generator: torch.Generator, inputs: int, outputs: int, gain: float = 1.0
    ) -> None:
        super().__init__()
        self.weight = uniform(generator, gain * math.sqrt(3 / inputs), outputs, inputs)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)
