"""The choice of precisions, on made-up layers whose errors add as independent ones do."""

import itertools
import math

import pytest

from crosstune.tuning import mixing


class Layers:
    ladder, lowest_is_fastest = ("bfloat16", "tf32", "float32"), True

    def __init__(self, losses, savings_s):
        """Each layer's loss in bfloat16, and the time that this saves it. tf32 saves half."""
        self.losses, self.savings_s, self.runs = losses, savings_s, 0
        self.layers = range(len(losses))

    def error(self, precisions):
        self.runs += 1
        shares = {"bfloat16": 1, "tf32": 1 / 8, "float32": 0}
        return math.hypot(*(self.losses[n] * shares[p] for n, p in precisions.items()))

    loss = error

    def latencies_s(self, precision):
        share = {"bfloat16": 1, "tf32": 0.5, "float32": 0}[precision]
        return {n: 100 - share * saving_s for n, saving_s in enumerate(self.savings_s)}

    def total_s(self, precisions):
        return sum(self.latencies_s(p)[n] for n, p in precisions.items())

    def chosen(self, max_error, seconds=1e9, earlier=None):
        return mixing.choose(self, 0.8 * max_error, seconds, earlier)


def test_one_run_is_enough_if_every_layer_may_be_narrow():
    layers = Layers([0.001] * 5, [1] * 5)
    assert set(layers.chosen(0.01).values()) == {"bfloat16"} and layers.runs == 1


@pytest.mark.parametrize("max_error", [0.05, 0.02, 0.008, 1e-9])
def test_it_is_the_fastest_mix_within_the_bound(max_error):
    layers = Layers([0.01, 0.01, 0.5, 0.001, 0.03], [50, 2, 10, 1, 20])
    mixes = (dict(enumerate(x)) for x in itertools.product(layers.ladder, repeat=5))
    fastest = min((x for x in mixes if layers.error(x) <= 0.8 * max_error), key=layers.total_s)
    chosen = layers.chosen(max_error)
    assert layers.error(chosen) <= 0.8 * max_error
    assert layers.total_s(chosen) <= 1.01 * layers.total_s(fastest)


def test_a_layer_that_gains_nothing_is_wide_once_there_is_a_choice():
    assert list(Layers([1e-6, 1, 1e-6], [-1, 1, 1]).chosen(0.01).values()) == [
        *("float32", "float32", "bfloat16")
    ]


def test_where_float32_may_win_it_stays_even_with_error_to_spare():
    layers = Layers([1e-6] * 3, [1, -1, 1])
    layers.lowest_is_fastest = False
    assert list(layers.chosen(0.01).values()) == ["bfloat16", "float32", "bfloat16"]


def test_with_no_time_layers_are_measured_in_groups():
    layers = Layers([1e-4] * 39 + [1], [1] * 40)
    assert list(layers.chosen(0.01, seconds=0).values()) == ["bfloat16"] * 30 + ["float32"] * 10
    assert layers.runs < 16


def test_an_earlier_choice_saves_the_search_only_if_it_keeps_the_bound():
    layers = Layers([0.5, 1e-4, 1e-4], [1] * 3)
    wide = {0: "float32", 1: "tf32", 2: "bfloat16"}
    assert layers.chosen(0.01, earlier=wide) == wide and layers.runs == 2
    assert layers.chosen(0.01, earlier=wide | {0: "tf32"}) == wide | {1: "bfloat16"}
