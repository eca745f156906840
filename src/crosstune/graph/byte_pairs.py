"""Gives an int8 layer x86's quicker instruction, where its weights show that to be exact.

Without VNNI, `pmaddubsw` adds the products of two adjacent bytes of the depth in 16 bits, and
saturates. Whatever the input is, it cannot if each such pair of weights adds up to 128 at most.
"""

from __future__ import annotations

from dataclasses import replace

from crosstune.graph.network import KernelCall, Network
from crosstune.kernel.dots import LARGEST_PAIR, PAIRED, WIDENED, dot_of, pair_sums
from crosstune.kernel.geometry import factors
from crosstune.kernel.types import Kernel
from crosstune.sizes import largest


def with_paired_bytes(network: Network) -> Network:
    return replace(network, calls=tuple(map(_paired, network.calls)))


def widens_weights(kernel: Kernel) -> bool:
    """Whether smaller weights would make it quicker."""
    return dot_of(kernel) is WIDENED and kernel.inputs[factors(kernel)[1]].constant


def _paired(call: KernelCall) -> KernelCall:
    if not widens_weights(kernel := call.kernel):
        return call
    weights = call.inputs[factors(kernel)[1]]
    at_most = replace(weights, shape=tuple(map(largest, weights.shape)))
    if abs(pair_sums(at_most.constant_values())).max(initial=0) > LARGEST_PAIR:
        return call
    attrs = tuple((name, PAIRED.name if name == "dot" else x) for name, x in kernel.attrs)
    return replace(call, kernel=replace(kernel, attrs=attrs))
