"""Attention is one operator, with a cache or without."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.random_kernels import decoding
from crosstune.kernel import reference
from crosstune.kernel.decoding import pages_of
from crosstune.kernel.types import Kernel, Operand, Step
from crosstune.measure.host import absent_device
from crosstune.records import codec
from crosstune.space.candidates import Space

CACHED = decoding.attention(tokens=1, past=180, heads=2, group=7, depth=64)
QUERIES, KEYS = Operand.dense((2, 5, 8)), Operand.dense((2, 300, 8))
PLAIN = Kernel("attention", (QUERIES, KEYS, KEYS), QUERIES)
CAP = Step("anchor"), Step("tanh", (0,))


def test_attention_with_a_cache_keeps_the_key_and_the_name_that_it_is_stored_under():
    stored = codec.encode_kernel(CACHED)
    assert (CACHED.op, stored["op"]) == ("attention", "causal_attention")
    assert CACHED.key == "c135fa41f8efb46591febcb6"  # As in the corpus.
    assert codec.decode_kernel(stored) == CACHED


def test_another_tuners_operator_of_that_name_keeps_it():
    kernel = replace(PLAIN, op="causal_attention")
    assert codec.decode_kernel(codec.encode_kernel(kernel)) == kernel


def test_the_fields_are_applied_in_the_order_of_the_formula():
    kernel = replace(decoding.attention(3, 2, 1, 1, 4, "float32", turned=False), prologue=CAP)
    rng = np.random.default_rng(0)
    q, k, v, cache = inputs = [rng.normal(size=x.shape).astype("f") for x in kernel.inputs]
    keys, values = (
        np.vstack([pages[0, 0, :2], new[:, 0]])
        for pages, new in zip(pages_of(cache), (k, v), strict=True)
    )
    for token, result in enumerate(reference.compute(kernel, inputs)):
        weights = np.exp(np.tanh(0.5 * keys[: token + 3] @ q[token, 0, 0]))
        assert np.allclose(result, weights @ values[: token + 3] / weights.sum(), atol=1e-6)


@pytest.mark.parametrize(
    ("kernel", "on_a_cpu", "on_a_gpu"),
    [
        (PLAIN, {"attention", "online_attention"}, {"gpu_attention"}),
        (CACHED, {"causal_attention"}, set()),
        (replace(PLAIN, attrs=(("scale", 0.5),)), set(), set()),
        (replace(CACHED, prologue=CAP), set(), set()),
    ],
    ids=["plain", "cached", "scaled", "cached and capped"],
)
def test_a_sketch_takes_only_the_fields_that_it_implements(kernel, on_a_cpu, on_a_gpu):
    assert set(Space(kernel, absent_device("x86-64-v3")).sketches) == on_a_cpu
    assert set(Space(kernel, absent_device("cuda:sm_80")).sketches) == on_a_gpu
