"""Inside TVM's own search, with made-up timings in place of building and running."""

import json
import subprocess
import sys

from crosstune.learn import weights

SCRIPT = """
import json, math, sys
from benchmarks.stock_metaschedule import load_only_x86_intrinsics
import numpy as np, tvm
from tvm import te
from tvm.s_tir import meta_schedule as ms
from crosstune.integrations.metaschedule import MambaModel
from crosstune.learn.metrics import pairwise_accuracy

load_only_x86_intrinsics()
a, b, k = te.placeholder((64, 64)), te.placeholder((64, 64)), te.reduce_axis((0, 64))
c = te.compute((64, 64), lambda i, j: te.sum(a[i, k] * b[k, j], k), name="matmul")
context = ms.TuneContext(
    te.create_prim_func([a, b, c]),
    target=tvm.target.Target({"kind": "llvm", "num-cores": 2}),
    space_generator="post-order-apply",
    search_strategy=ms.search_strategy.EvolutionarySearch(population_size=128, genetic_num_iters=1),
    rand_state=1,
    num_threads=1,
)

def cost(candidate):
    trace = candidate.sch.trace
    tiles = [trace.decisions[i] for i in trace.insts if i.kind.name == "SamplePerfectTile"]
    return 1e-3 * (1 + abs(math.log2(int(tiles[1][-1]) / 8)))

model = MambaModel()
context.pre_tuning(1000, 20, context.generate_design_space(), ms.database.MemoryDatabase(), model)
strangers, means = list(context.generate_measure_candidates()), []
for _ in range(4):
    batch = context.generate_measure_candidates()
    results = [ms.runner.RunnerResult([cost(x)], None) for x in batch]
    results[0] = ms.runner.RunnerResult(None, "it crashed")
    model.update(context, batch, results)
    context.notify_runner_results(batch, results)
    means.append(np.mean(list(map(cost, batch))))
model.save(sys.argv[1])
scores = MambaModel(sys.argv[1]).predict(context, strangers)
print(json.dumps([means, scores.min(), pairwise_accuracy(scores, list(map(cost, strangers)))]))
"""


def test_it_learns_guides_the_search_and_is_saved(tmp_path):
    """In a process of its own, since MetaSchedule registers much that cannot be taken back."""
    command = [sys.executable, "-c", SCRIPT, tmp_path / "model"]
    outcome = subprocess.run(command, capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stderr[-2000:]
    means, least_score, accuracy = json.loads(outcome.stdout.splitlines()[-1])
    assert means[-1] < 0.65 * means[0] and least_score > 0 and accuracy > 0.65
    assert len(weights.load(tmp_path / "model").kernels) == 1
