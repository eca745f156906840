"""What every experiment works with: the data, trained models that are kept, and the measures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.study.workloads import Workloads
from crosstune.files import replacing
from crosstune.learn import weights
from crosstune.learn.evaluation import RANDOM_START, rankable
from crosstune.learn.metrics import pairwise_accuracy, top_k
from crosstune.learn.model import CostModel
from crosstune.learn.models.neural import NeuralCostModel
from crosstune.records.types import Record

# An arm's result for each kernel: top-1, top-5 and pairwise on its random start, then on its trace.
Scores = dict[str, list[float]]


@dataclass(frozen=True)
class Bench:
    data: Workloads
    work: Path
    steps: int  # Of a training run.

    def kept(self, name: str, make: Callable[[], NeuralCostModel]) -> NeuralCostModel:
        """A model that several experiments use. It is trained once, and read from its file."""
        path = self.work / f"{name}.safetensors"
        if not path.exists():
            content = weights.to_bytes(
                weights.TrainedModel(make(), devices=(), kernels=frozenset())
            )
            with replacing(path) as file:
                file.write(content)
        return weights.load(path).model

    def judge(self, model: CostModel, device: str, keys: Sequence[str]) -> Scores:
        return judge(model, self.data.records(device, keys))


def judge(
    model: CostModel, records: Sequence[Record], counts: Callable[[Record], bool] = lambda _: True
) -> Scores:
    """Only the records that `counts` accepts are ranked."""
    results = {}
    for trace in rankable(records):
        places = [at for at, record in enumerate(trace) if counts(record)]
        scores = model.score([trace[at].features for at in places])
        costs = [trace[at].cost for at in places]
        results[trace[0].kernel.key] = [
            round(value, 4)
            for end in (sum(at < RANDOM_START for at in places), None)
            for view in [(scores[:end], costs[:end])]
            for value in (top_k(*view, 1), top_k(*view, 5), pairwise_accuracy(*view))
        ]
    return results
