import time

from crosstune.frontend.importer import import_network
from crosstune.frontend.source import open_model
from crosstune.learn.models.mamba import mamba
from crosstune.records.store import Store
from crosstune.search import dispatching
from crosstune.search.ranged import RangedSearch
from crosstune.search.tuner import Tuner
from tests.ranged_models import saved
from tests.search.machine import DEVICE, MadeUpRunner


def test_the_search_finds_a_better_packing_than_the_first_choices_had(tmp_path):
    """The made-up machine favours panels of three vectors."""
    text = "(float[rows,90] x) => (float[rows,256] y) { y = MatMul(x, w) }"
    path = saved(text, {"w": (90, 256)}, tmp_path / "m.onnx")
    source = open_model(path, {"x": (range(40, 200), 90)}, ranged=True)
    ranged = RangedSearch(import_network(source), source.ranges, DEVICE, dispatching.by_estimate)

    def widths():
        (choice,) = ranged.winners(tuner, ()).values()
        return {dict(program.decisions)["vectors"] for program in choice.programs}

    with Store() as store:
        tuner = Tuner(ranged.kernels(), DEVICE, MadeUpRunner(), store, most_trials=240)
        tuner.start(bool)
        ranged.choose_packings(tuner, bool)
        assert widths() != {3}
        ranged.settle_packings(tuner, mamba(), time.monotonic() + 600, bool, 0)
    assert widths() == {3} and 90 < tuner.trials < 140
