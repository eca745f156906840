"""How well each source of a GPU's first cost model ranks the corpus's candidates.

    python -m benchmarks.gpu.ranking LOGS

A fifth of the corpus's kernels is held back to judge on.
"""

import sys
import zlib
from pathlib import Path

from benchmarks import results
from benchmarks.corpus import files, knowledge
from benchmarks.gpu import publish
from benchmarks.study import workloads
from crosstune.learn import evaluation, training
from crosstune.learn.models.mamba import mamba


def main(logs: Path) -> None:
    records = [record for own in files.read(files.FOLDERS["gpu"]).values() for record in own]
    held = {r.kernel for r in records if zlib.crc32(r.kernel.key.encode()) % 5 == 0}
    own = [record for record in records if record.kernel not in held]
    (work := results.WORK.parent / "study").mkdir(parents=True, exist_ok=True)
    public = [r for trace in workloads.load(logs, work).traces["V100"].values() for r in trace]
    models = {
        "The analytical estimate": mamba(),
        "Ansor's public logs of a V100": training.train(mamba(), public, knowledge.STEPS["gpu"]),
        "The corpus's other kernels": training.train(mamba(), own, knowledge.STEPS["gpu"]),
    }
    test = evaluation.rankable(record for record in records if record.kernel in held)
    found = {name: evaluation.evaluate(model, test) for name, model in models.items()}
    rows = {name: [x.top1, x.pairwise] for name, x in found.items()}
    publish.update(ranking={"kernels": len(test), "models": rows})
    publish.PAGE.write_text(publish.page_text())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
