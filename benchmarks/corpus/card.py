"""Writes the corpus's counts, and how well its timings agree, into its card."""

from collections.abc import Sequence

import numpy as np

from benchmarks import pages
from benchmarks.corpus import files
from crosstune.learn.metrics import pairwise_accuracy, top_k
from crosstune.records.types import Record, Status
from crosstune.search import collection

PAGE = files.FOLDER / "README.md"

_FEWEST_REPEATS = 4


def _row(title: str, records: Sequence[Record]) -> list[str]:
    valid = [record for record in records if record.status is Status.OK]
    repeats = collection.timed_twice(valid)
    sets = [np.array(pairs).T for pairs in repeats if len(pairs) >= _FEWEST_REPEATS]
    return [
        title,
        f"{len({record.kernel.key for record in valid})}",
        f"{len(valid):,}",
        f"{len(records) - len(valid):,}",
        f"{sum(map(len, repeats)):,}",
        f"{collection.noise(valid):.1%}",
        f"{np.mean([pairwise_accuracy(-first, second) for first, second in sets]):.3f}",
        f"{np.mean([top_k(-first, second, 1) for first, second in sets]):.3f}",
    ]


def page_text() -> str:
    platforms = files.read()
    rows = sorted(_row(files.title(device), records) for device, records in platforms.items())
    rows.append(_row("All CPUs", [record for records in platforms.values() for record in records]))
    rows += [_row(gpu.name, records) for gpu, records in files.read(files.FOLDERS["gpu"]).items()]
    header = ["Platform", "Kernels", "Valid", "Failed", "Timed twice", "Gap", "Pairwise", "Top-1"]
    return pages.filled(PAGE, {"platforms": pages.table(header, rows)})


if __name__ == "__main__":
    PAGE.write_text(page_text())
