"""Boosted trees on TVM's features of the lowered program, as in TVM's own `XGBModel`.

The trees score each store, and a program's score is the sum. The loss is that sum's squared error
against `t_best / t`, weighted by the same label.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosstune.errors import UsageError
from crosstune.learn.lists import labelled
from crosstune.learn.model import Floats, Lowering, OnProgress, ignore_progress
from crosstune.records.types import STORE_FEATURES, Features, Record

_SETTINGS = {"max_depth": 10, "gamma": 0.001, "min_child_weight": 0, "eta": 0.2, "base_score": 0}
_MOST_TREES = 200
_SEARCH_TREES = 40
_GROWTH = 1.2  # A search's trees are grown anew when its records have grown by this factor.


class BoostedCostModel:
    name = "xgb"

    def __init__(self, seed: int, lowering: Lowering) -> None:
        try:
            import xgboost
        except ImportError:
            raise UsageError("The xgb cost model needs XGBoost: pip install xgboost-cpu") from None
        self._xgboost, self._lowering = xgboost, lowering
        self._rng = np.random.default_rng(seed)
        self._trained: Any = None  # The trees of `train`, on which a search's are stacked.
        self._trees: Any = None
        self._fitted = 0

    def _stores(self, candidates: Sequence[Features]) -> tuple[Any, NDArray[np.intp]]:
        programs = self._lowering(candidates)
        owners = np.repeat(np.arange(len(programs)), [len(program) for program in programs])
        return self._xgboost.DMatrix(np.vstack(programs), nthread=1), owners

    def score(self, candidates: Sequence[Features]) -> Floats:
        if self._trees is None or not candidates:
            return self._rng.random(len(candidates), np.float32)
        stores, owners = self._stores(candidates)
        return np.bincount(owners, self._trees.predict(stores), len(candidates)).astype(np.float32)

    def embed(self, candidates: Sequence[Features]) -> Floats:
        return np.array([program.sum(0) for program in self._lowering(candidates)], np.float32)

    def fit(self, records: Sequence[Record], steps: int) -> None:
        if steps and len(records) >= _GROWTH * self._fitted:
            self._fitted = len(records)
            self._trees = self._boosted(records, _SEARCH_TREES, ignore_progress)

    def train(
        self, records: Sequence[Record], steps: int, on_progress: OnProgress = ignore_progress
    ) -> None:
        self._trees = self._trained = self._boosted(records, min(steps, _MOST_TREES), on_progress)

    def _boosted(self, records: Sequence[Record], trees: int, on_progress: OnProgress) -> Any:
        if not (groups := labelled(records)):
            return self._trained
        speeds = np.hstack([speeds for _, speeds in groups])
        stores, owners = self._stores([r.features for members, _ in groups for r in members])
        # TVM gives a failure no weight. A little is needed for failures to rank last.
        weights, rounds = np.where(speeds > 0, speeds, 0.1)[owners], iter(range(trees))
        # The step is shared among a program's stores, or their sum would overshoot.
        curvatures = weights * np.bincount(owners)[owners]

        def objective(scores: Floats, _: Any) -> tuple[NDArray[Any], NDArray[Any]]:
            on_progress(next(rounds) / trees)
            errors = np.bincount(owners, scores, len(speeds)) - speeds
            return errors[owners] * weights, curvatures

        settings = _SETTINGS | {"nthread": 1}
        return self._xgboost.train(settings, stores, trees, obj=objective, xgb_model=self._trained)

    def state(self) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
        if self._trees is None:
            return {}, {}
        return {}, {"trees": np.frombuffer(self._trees.save_raw("ubj"), np.uint8)}

    def restore(self, layout: Mapping[str, Any], arrays: Mapping[str, NDArray[Any]]) -> None:
        if arrays:
            trees = self._xgboost.Booster({"nthread": 1}, model_file=bytearray(arrays["trees"]))
            if trees.num_features() != STORE_FEATURES:
                raise ValueError("the trees read other features")
            self._trees = self._trained = trees
