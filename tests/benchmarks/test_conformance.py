"""A seeded sample of ONNX's node tests. `make conformance` runs them all."""

import random

import numpy as np
import pytest

from benchmarks.conformance import cases, publish
from benchmarks.conformance.judging import PASSED, REFUSED, WRONG, hurried, judge

SAMPLE, SHARES = 60, 6


@pytest.mark.parametrize("share", range(SHARES))
def test_each_case_passes_or_is_refused_as_the_docs_say(share, tmp_path):
    every, causes = cases.standard(), publish.read()["unpassed"].values()
    excused = {name for own in causes for names in own.values() for name in names}
    for name in random.Random(0).sample(sorted(every), SAMPLE)[share::SHARES]:
        with hurried():
            outcome, cause = judge(every[name], tmp_path)
        may_be_refused = name in excused or not every[name].counts
        assert outcome == PASSED or (outcome == REFUSED and may_be_refused), (name, outcome, cause)


def test_a_wrong_answer_would_be_seen(tmp_path):
    case = cases.standard()["test_relu"]
    ((inputs, (output,)),) = case.data
    assert judge(case._replace(data=[(inputs, [output + np.float32(0.01)])]), tmp_path)[0] == WRONG
