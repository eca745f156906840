from dataclasses import replace

import pytest

from crosstune.knowledge.base import KnowledgeBase, own_path, shipped
from crosstune.knowledge.policy import open_policy
from crosstune.learn import weights
from crosstune.learn.models.frozen import FrozenMamba
from crosstune.records.speeds import typical_speeds
from crosstune.records.store import Store
from crosstune.search.remembering import FixedScorer, chosen_by
from crosstune.space.candidates import Space
from tests.sites.contract import SPACE

pytestmark = pytest.mark.usefixtures("empty_cache")


def test_first_choices_are_made_once_for_a_device_and_a_knowledge_base(monkeypatch, home):
    scored, score = [], FrozenMamba.score
    monkeypatch.setattr(FrozenMamba, "score", lambda *x: scored.append(x) or score(*x))

    def choose(space=SPACE, searches=False):
        scored.clear()
        with Store() as store:
            knowledge = KnowledgeBase(store, 0, False, bool)
            choices = open_policy("mamba", knowledge, 0, 0, None, searches).initialiser(space)
        return choices, bool(scored)

    first, is_scored = choose()
    assert is_scored and choose() == choose(searches=True) == (first, False)
    assert choose(Space(SPACE.kernel, replace(SPACE.device, speeds=typical_speeds(128, 1))))[1]
    assert choose(SPACE.pinned("matmul", {"vectors": 1}))[1]
    own_path().write_bytes(weights.to_bytes(replace(shipped(), exemplars=())))
    assert choose()[1]


def test_only_a_fixed_scorers_answers_are_remembered():
    one, other = FixedScorer(list, "one"), FixedScorer(list, "other")
    scorers = one, one, other, list, list
    answers = [chosen_by(x, ["question"], lambda n=n: n) for n, x in enumerate(scorers)]
    assert answers == [0, 0, 2, 3, 4]
