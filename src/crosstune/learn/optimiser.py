"""An optimiser that can run inside a search: on one thread, and with a quick start."""

import contextlib
import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

_BETA_MEAN, _BETA_SQUARE = 0.9, 0.99
_MAX_GRADIENT_NORM = 0.5
_WARM_UP = 0.03  # The share of a training run in which the learning rate rises.

ByName = dict[str, Tensor]  # One tensor for each of a network's parameters.


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Keep torch off its thread pool, whose workers spin on while candidates are being timed."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def cosine_schedule(done: float) -> float:
    """The learning rate's factor through a training run: a short rise, then a cosine."""
    return min(1.0, (done + 1e-3) / _WARM_UP) * (1 + math.cos(math.pi * done)) / 2


def compute_gradients(network: nn.Module, loss: Tensor) -> ByName:
    """Of the parameters that the loss depends on."""
    parameters = {name: p for name, p in network.named_parameters() if p.requires_grad}
    found = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
    return {name: g for name, g in zip(parameters, found, strict=True) if g is not None}


def zero_padded(tensor: Tensor | None, like: Tensor) -> Tensor:
    """What was kept about a parameter, with zeros for the rows that it has gained since."""
    if tensor is not None and tensor.shape == like.shape:
        return tensor
    result = torch.zeros_like(like)
    if tensor is not None:
        result[: len(tensor)] = tensor
    return result


class Adam:
    """Adam with a clipped gradient norm and decoupled weight decay.

    `torch.optim` imports torch's compiler, which takes seconds, and cannot follow a parameter
    that gains rows.
    """

    def __init__(self, network: nn.Module, learning_rate: float, weight_decay: float) -> None:
        self._network = network
        self._learning_rate = learning_rate
        self._weight_decay = weight_decay
        self._means: ByName = {}
        self._squares: ByName = {}
        self._steps = 0

    def step(self, loss: Tensor, lr_scale: float = 1.0) -> None:
        """`lr_scale` multiplies the learning rate."""
        self.apply(compute_gradients(self._network, loss), lr_scale)

    def apply(
        self, gradients: ByName, lr_scale: float, scales: Mapping[str, Tensor | float] | None = None
    ) -> None:
        """`scales` multiply the steps of the weights that they name."""
        norm = float(torch.cat([gradient.flatten() for gradient in gradients.values()]).norm())
        if not math.isfinite(norm):
            return  # One such update would spoil every weight for the rest of the run.
        clip = _MAX_GRADIENT_NORM / max(norm, _MAX_GRADIENT_NORM)
        self._steps += 1
        plain_rate = lr_scale * self._learning_rate
        rate = plain_rate * math.sqrt(1 - _BETA_SQUARE**self._steps) / (1 - _BETA_MEAN**self._steps)
        with torch.no_grad():
            for name, parameter in self._network.named_parameters():
                if (gradient := gradients.get(name)) is None:
                    continue
                mean = self._means[name] = zero_padded(self._means.get(name), parameter)
                square = self._squares[name] = zero_padded(self._squares.get(name), parameter)
                mean.mul_(_BETA_MEAN).add_(gradient, alpha=(1 - _BETA_MEAN) * clip)
                square.mul_(_BETA_SQUARE).addcmul_(
                    gradient, gradient, value=(1 - _BETA_SQUARE) * clip**2
                )
                if parameter.ndim > 1 and self._weight_decay:
                    parameter.mul_(1 - plain_rate * self._weight_decay)
                push = mean * scales[name] if scales and name in scales else mean
                parameter.addcdiv_(push, square.sqrt().add_(1e-8), value=-rate)
