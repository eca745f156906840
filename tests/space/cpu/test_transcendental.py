import numpy as np
import pytest

from crosstune.kernel import steps
from crosstune.kernel.types import Kernel, Operand, Step
from crosstune.measure.host import host_device
from crosstune.runtime import cpu
from crosstune.search.initialisers import by_estimate
from crosstune.space.candidates import Space
from tests.space.cpu import guarded

INF, NAN, HUGE = np.inf, np.nan, np.finfo(np.float32).max
TARGETS = [name for name in cpu.INSTRUCTION_SETS if not cpu.missing_instructions(name)]


def compiled(op, x, target):
    x, device = np.asarray(x, np.float32), host_device(target, 1)
    vector, attrs = Operand.dense(x.shape), (("axes", ()), ("shape", x.shape))
    kernel = Kernel("rows", (vector,), vector, attrs, (Step("input"), Step(op, (0,))))
    _, run = guarded.build(kernel, device, by_estimate(Space(kernel, device))[0])
    return run([x], x)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("op", ["exp", "sigmoid", "tanh", "erf", "gelu", "expm1", "atan"])
def test_the_error_is_within_the_stated_bound(op, target):
    small = np.geomspace(1e-30, 1, 5000)
    x = np.concatenate(
        [np.linspace(-86.9, 88.7, 100_000), np.linspace(-10, 10, 100_000), small, -small]
    )
    x = x.astype(np.float32)
    exact = steps.apply(op, [x.astype(np.float64)], "float64")
    scale = np.maximum(np.abs(x), 1) if op == "gelu" else np.abs(exact)
    assert (np.abs(compiled(op, x, target) - exact) / scale).max() < 1e-6


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("op", ["sin", "cos", "log", "log1p"])
def test_the_bound_holds_over_all_sizes_and_near_the_zeros(op, target):
    near_zeros = np.arange(1, 20_000) * np.pi / 2, np.linspace(0.99, 1.01, 1000)
    x = np.concatenate(
        [np.geomspace(2e-38, 3e38, 100_000), np.linspace(1e-3, 9, 50_000), *near_zeros]
    )
    x = (np.concatenate([x, -x]) if op in ("sin", "cos") else x).astype(np.float32)
    exact = steps.apply(op, [x.astype(np.float64)], "float64")
    np.testing.assert_allclose(
        compiled(op, x, target), exact, rtol=1e-6, atol=2e-13 * (op in ("sin", "cos"))
    )


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("op", "expected"),
    [
        ("exp", [0, 0, 0, 1, INF, INF, INF, NAN]),
        ("expm1", [-1, -1, -1, 0, INF, INF, INF, NAN]),
        ("log", [NAN, NAN, NAN, -INF, np.log(1e4), np.log(HUGE), INF, NAN]),
        ("log1p", [NAN, NAN, NAN, 0, np.log1p(1e4), np.log(HUGE), INF, NAN]),
        ("sigmoid", [0, 0, 0, 0.5, 1, 1, 1, NAN]),
        ("tanh", [-1, -1, -1, 0, 1, 1, 1, NAN]),
        ("erf", [-1, -1, -1, 0, 1, 1, 1, NAN]),
        ("gelu", [0, 0, 0, 0, 1e4, HUGE, INF, NAN]),
    ],
)
def test_extreme_arguments_give_the_limits(op, expected, target):
    actual = compiled(op, [-INF, -HUGE, -1e4, 0, 1e4, HUGE, INF, NAN], target)
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=2e-6 if op == "gelu" else 0)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("op", "x", "y"),
    [("cos", [0, np.pi], [1, -1]), ("sin", [0, np.pi / 2], [0, 1]), ("log", [1, 1], [0, 0])],
)
def test_values_that_may_meet_a_floor_or_a_domain_are_exact(op, x, y, target):
    assert compiled(op, x, target).tolist() == y
