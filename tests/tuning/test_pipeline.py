"""What one pipeline from options to artifact promises, whatever the kind of model."""

import onnx
import pytest
import torch

import crosstune
from crosstune.commands.info import info
from crosstune.measure.host import host_device
from crosstune.tuning import drafts, graph_search
from crosstune.tuning.mix_trials import MixTrials
from tests.tuning.test_bound import cancelling, two_layers
from tests.tuning.test_uncalibrated import int8_is_fastest, tuned  # noqa: F401

pytestmark = [
    pytest.mark.usefixtures("without_workers", "int8_is_fastest"),
    pytest.mark.filterwarnings("ignore:.*no dot product"),
]


@pytest.mark.filterwarnings("ignore:.*nothing to gain")
@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_a_build_is_packed_and_linked_once(precision, tmp_path, monkeypatch):
    """With no instruction for bfloat16 there is no mix to try, and still an error to measure."""
    written, write = [], drafts.write_artifact
    monkeypatch.setattr(drafts, "write_artifact", lambda *x: written.append(write(*x)))
    options = {"inputs": cancelling(), "target": host_device().isa, "precision": precision}
    result = tuned(two_layers(), tmp_path, **options)
    about = info(result.path)
    assert len(written) == 1 and (about.checked_against, about.error) == (
        "ONNX Runtime",
        result.error,
    )
    assert (result.error is None) == (precision is None)


def test_precisions_are_taken_from_the_store(tmp_path, monkeypatch):
    first = tuned(two_layers(), tmp_path, inputs=cancelling())
    monkeypatch.delattr(MixTrials, "loss")  # No layer is measured alone again.
    assert tuned(two_layers(), tmp_path, inputs=cancelling()).layers == first.layers
    assert sorted(layer.precision == "int8" for layer in first.layers) == [False, True]


@pytest.mark.parametrize(
    ("speedups", "wins"),
    [([1.1, 1.05], True), ([1.1, 1.01], False), ([1.01], False), ([1.1, None], False)],
)
def test_a_rival_has_to_win_clearly_twice(speedups, wins):
    assert graph_search.wins(iter(speedups).__next__) == wins


def test_a_search_trains_its_cost_model_in_a_callers_inference_mode(tmp_path):
    onnx.save(two_layers(), tmp_path / "m.onnx")
    with torch.inference_mode():
        result = crosstune.tune(
            tmp_path / "m.onnx", tmp_path / "m.ct", inputs=cancelling(), trials=16
        )
    assert result.trials == 16
