import random
from dataclasses import replace

import numpy as np
import pytest

from crosstune.knowledge.base import SHIPPED
from crosstune.learn import weights
from crosstune.learn.models.tlp import tlp
from crosstune.records.speeds import typical_speeds
from crosstune.space.candidates import Space


@pytest.mark.parametrize("kind", SHIPPED)
def test_it_scores_as_the_model_in_torch_does(kind):
    known, frozen = weights.load(SHIPPED[kind]), weights.load_frozen(SHIPPED[kind])
    rng, candidates = random.Random(0), []
    for kernel, device, _ in rng.sample(known.exemplars, 50):
        if kind == "cpu":  # One that lies outside what was trained on.
            speeds = typical_speeds(128, 2)
            device = rng.choice([device, replace(device, threads=32, cores=32, speeds=speeds)])
        space = Space(kernel, device)
        candidates += [space.features(space.sample(rng)) for _ in range(3)]
    for batch in (candidates, candidates[:1], []):
        scores = frozen.model.score(batch)
        np.testing.assert_allclose(scores, known.model.score(batch), atol=1e-4)
        assert scores.dtype == np.float32
    assert frozen.exemplars == known.exemplars


def test_other_networks_are_left_to_torch(tmp_path):
    known = weights.load(SHIPPED["cpu"])
    known.model.network.add_head("a device")
    for model in (known.model, tlp(0)):
        (tmp_path / "m").write_bytes(weights.to_bytes(replace(known, model=model)))
        assert weights.load_frozen(tmp_path / "m") is None
