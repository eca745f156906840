"""The cost models that can be trained, by name."""

from collections.abc import Callable

from crosstune.learn.model import Learner, Lowering
from crosstune.learn.models import joint, mamba, tlp
from crosstune.learn.models.boosted import BoostedCostModel
from crosstune.learn.models.tenset import tenset_mlp

_READ_PRIMITIVES: dict[str, Callable[[int], Learner]] = {
    "mamba": mamba.mamba,
    "tlp": tlp.tlp,
    "mtl-tlp": tlp.mtl_tlp,
    "joint": joint.joint,
}
READ_PROGRAMS: dict[str, Callable[[int, Lowering], Learner]] = {
    "tenset-mlp": tenset_mlp,
    "xgb": BoostedCostModel,
}
LEARNERS = (*_READ_PRIMITIVES, *READ_PROGRAMS)


def create(name: str, seed: int, lowering: Lowering | None = None) -> Learner:
    """Raises KeyError for an unknown name, or for one of `READ_PROGRAMS` with no `lowering`."""
    if name in READ_PROGRAMS and lowering:
        return READ_PROGRAMS[name](seed, lowering)
    return _READ_PRIMITIVES[name](seed)
