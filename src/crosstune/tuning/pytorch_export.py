"""Makes one ONNX file of a PyTorch model, which is that model at every size that it takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from crosstune.check.pytorch import ExportComparison
from crosstune.check.sizes import points_to_check
from crosstune.errors import UsageError
from crosstune.frontend import branching
from crosstune.frontend.importer import tensor_sizes, within_its_limits
from crosstune.frontend.pytorch.original import Original
from crosstune.frontend.ranges import Ranges
from crosstune.frontend.regions import NONE, Region, RegionMap
from crosstune.frontend.shapes import bind_shapes
from crosstune.frontend.source import Source
from crosstune.kernel.types import Shape
from crosstune.sizes import value_at
from crosstune.tuning.region_search import Covering, RegionSearch, open_export
from crosstune.tuning.settings import Shapes

_FLOPS_PER_ELEMENT = 200  # A rough figure, to keep the comparisons from taking long.


@dataclass(frozen=True)
class Exported:
    source: Source
    original: Original
    parts: Sequence[Source] = ()  # If it joins several exports: each, with ranges that it is for.

    def compare_within(self, source: Source) -> None:
        """Compares the file with PyTorch on the examples, and all over the ranges of `source`.

        That is this export's source, with any further limits. Raises MismatchError.
        """
        comparison = ExportComparison(self.original, source)
        comparison.on_examples()
        if source.ranges:
            each = (x for part in (source, *self.parts) for x in _shapes_to_compare(part))
            for shapes in dict.fromkeys(each):
                if source.ranges.point_of(shapes) is not None:
                    comparison.at(shapes)


def exported(original: Original, shapes: Shapes, folder: Path, may_branch: bool) -> Exported:
    """Exports it into a folder. `shapes` has ranges by the inputs' names, or is empty.

    Unless it `may_branch`, which native code cannot, only the examples' region is kept.
    """
    if ranges := _ranges_of(original, shapes):
        return _joined(original, RegionSearch(original, ranges, folder).run(may_branch), folder)
    original.export(original.examples, {}, path := folder / "model.onnx")
    fixed = (x.shape for x in original.examples.values())
    return Exported(open_export(original, path, fixed), original)


def _ranges_of(original: Original, shapes: Shapes) -> Ranges | None:
    examples: dict[str, Any] = {name: x.shape for name, x in original.examples.items()}
    declared = {name: (None,) * len(x) if name in shapes else x for name, x in examples.items()}
    given: dict[str, Any] = {**examples, **shapes}
    bound = bind_shapes(original.name, declared, given, ranged=True)
    if ranges := Ranges.of(bound, declared):
        ranges = ranges.joined(list(examples.values()))
        fits = ranges.point_of(list(examples.values())) is not None
    else:
        fits = bound == examples
    if not fits:
        has, takes = (original.describe(x.values()) for x in (examples, bound))
        raise UsageError(f"The example has {has}, which is not within {takes}. Give one that is.")
    return ranges


def _joined(original: Original, covering: Covering, folder: Path) -> Exported:
    """Writes the file for the ranges that are kept, with the exports that are needed there."""
    grid = np.ix_(*covering.searched.values)
    inside = [np.isin(x, kept) for x, kept in zip(grid, covering.kept.values, strict=True)]
    regions = [Region(x.export, [*x.masks, *inside]) for x in covering.regions]
    used = np.setdiff1d(RegionMap(covering.searched, regions).table, [NONE]).tolist()
    regions = [Region(used.index(x.export), x.masks) for x in regions if x.export in used]
    exports, by_size = [covering.exports[n] for n in used], RegionMap(covering.searched, regions)
    # An export's file notes its tensors' shapes, which hold only in the region of its trace.
    model = branching.joined(exports, by_size) if len(regions) > 1 else exports[0].model
    source, parts = _saved(original, model, covering.kept, folder / "model.onnx"), []
    for number, export in enumerate(exports if len(exports) > 1 else ()):
        point = next(by_size.points(number, covering.searched.typical))
        ranges, path = by_size.ranges_around(point, number), folder / f"part{number}.onnx"
        parts.append(within_its_limits(_saved(original, export.model, ranges, path)))
    return Exported(source, original, parts)


def _saved(original: Original, model: onnx.ModelProto, ranges: Ranges, path: Path) -> Source:
    """Saves it with each axis named after its size. The exporter's names tie other axes."""
    names = {}
    for value, dims in zip(model.graph.input, ranges.dims, strict=True):
        for dim, name in zip(value.type.tensor_type.shape.dim, dims, strict=True):
            if isinstance(name, str):
                names[dim.dim_param] = name
                dim.dim_param = name
    for value in (*model.graph.output, *model.graph.value_info):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param:
                dim.dim_param = names.get(dim.dim_param, dim.dim_param)
    path.write_bytes(model.SerializeToString())
    return open_export(original, path, ranges.taken)


def _shapes_to_compare(source: Source) -> list[tuple[Shape, ...]]:
    if not source.ranges:
        return [tuple(x.shape for x in source.inputs)]
    flops = partial(value_at, _FLOPS_PER_ELEMENT * sum(tensor_sizes(source).values()))
    return [tuple(source.ranges.shapes_at(x)) for x in points_to_check(source, flops)]
