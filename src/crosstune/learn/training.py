"""What a torch model needs to train inside a search: one thread, and a quick start."""

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

_BETA_MEAN, _BETA_SQUARE = 0.9, 0.99
_MAX_GRADIENT_NORM = 0.5


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Keep torch off its thread pool, whose workers spin on while candidates are being timed."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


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


class Adam:
    """Adam with a clipped gradient norm and decoupled weight decay.

    `torch.optim` imports torch's compiler, which takes seconds, and cannot follow a parameter
    that gains rows.
    """

    def __init__(self, network: nn.Module, learning_rate: float, weight_decay: float) -> None:
        self._network = network
        self._learning_rate = learning_rate
        self._weight_decay = weight_decay
        self._moments: dict[str, tuple[Tensor, Tensor]] = {}
        self._steps = 0

    def step(self, loss: Tensor) -> None:
        parameters = dict(self._network.named_parameters())
        gradients = torch.autograd.grad(loss, list(parameters.values()))
        norm = float(torch.cat([gradient.flatten() for gradient in gradients]).norm())
        if not math.isfinite(norm):
            return  # One such update would spoil every weight for the rest of the run.
        clip = _MAX_GRADIENT_NORM / max(norm, _MAX_GRADIENT_NORM)
        self._steps += 1
        rate = self._learning_rate * math.sqrt(1 - _BETA_SQUARE**self._steps)
        rate /= 1 - _BETA_MEAN**self._steps
        with torch.no_grad():
            for (name, parameter), gradient in zip(parameters.items(), gradients, strict=True):
                mean, square = self._moments_of(name, parameter)
                mean.mul_(_BETA_MEAN).add_(gradient, alpha=(1 - _BETA_MEAN) * clip)
                square.mul_(_BETA_SQUARE)
                square.addcmul_(gradient, gradient, value=(1 - _BETA_SQUARE) * clip**2)
                if parameter.ndim > 1:
                    parameter.mul_(1 - self._learning_rate * self._weight_decay)
                parameter.addcdiv_(mean, square.sqrt().add_(1e-8), value=-rate)

    def _moments_of(self, name: str, parameter: Tensor) -> tuple[Tensor, Tensor]:
        known = self._moments.get(name, ())
        if not known or known[0].shape != parameter.shape:
            self._moments[name] = (torch.zeros_like(parameter), torch.zeros_like(parameter))
            for grown, old in zip(self._moments[name], known, strict=False):
                grown[: len(old)] = old
        return self._moments[name]
