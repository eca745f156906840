"""A seeded sample of ONNX's node tests. `make conformance` runs them all."""

import random

import numpy as np
import pytest

from benchmarks.conformance import cases, publish
from benchmarks.conformance.judging import INHERITED, PASSED, REFUSED, WRONG, hurried, judge

SAMPLE, SHARES = 60, 6
UNPASSED = REFUSED, INHERITED


@pytest.mark.parametrize("share", range(SHARES))
def test_each_case_passes_or_is_refused_as_the_docs_say(share, tmp_path):
    every, causes = cases.standard(), publish.read()["unpassed"].values()
    excused = {name for own in causes for names in own.values() for name in names}
    for name in random.Random(0).sample(sorted(every), SAMPLE)[share::SHARES]:
        with hurried():
            verdict = judge(every[name], tmp_path)
        must_be_native = every[name].counts and name not in excused
        assert verdict.is_native or not must_be_native, (name, verdict)
        allowed = [PASSED] if must_be_native or verdict.onnxruntime_passes else [PASSED, *UNPASSED]
        assert verdict.outcome in allowed, (name, verdict)


def test_a_wrong_answer_would_be_seen(tmp_path):
    case = cases.standard()["test_relu"]
    ((inputs, (output,)),) = case.data
    assert judge(case._replace(data=[(inputs, [output + np.float32(0.01)])]), tmp_path)[0] == WRONG
