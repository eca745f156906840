"""Watches ONNX Runtime run a model: each value's type and shapes, and each node's time."""

from __future__ import annotations

import itertools
import json
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from crosstune.errors import ModelError
from crosstune.kernel.types import Shape
from crosstune.measure.compare import time_call
from crosstune.partition.feeds import Feed
from crosstune.partition.graph_files import WholeGraph
from crosstune.runtime.parts import brief
from crosstune.runtime.without_telemetry import onnxruntime

_FEWEST_FEEDS, _MOST_FEEDS = 3, 5


class Trace(NamedTuple):
    feeds: list[Feed]  # That it ran on. The user's come first.
    runs_s: list[float]  # What each took.
    types: dict[str, str]  # Such as "tensor(float)".
    shapes: dict[str, list[Shape]]  # On each feed. It lacks those of what is no tensor.
    times_s: list[float]  # By a node's number: the mean over the feeds.

    def affordable(self, count: int, seconds: float) -> list[Feed]:
        """The first `count` feeds, and those of the quickest others that fit into the time."""
        others = sorted(range(count, len(self.feeds)), key=self.runs_s.__getitem__)
        totals_s = itertools.accumulate(self.runs_s[number] for number in others)
        quick = (n for n, total_s in zip(others, totals_s, strict=True) if total_s < seconds)
        return [*self.feeds[:count], *(self.feeds[number] for number in quick)]

    def tensor_type(self, name: str) -> onnx.TypeProto | None:
        """Without a shape."""
        if not (match := re.fullmatch(r"tensor\((\w+)\)", self.types.get(name, ""))):
            return None
        code = onnx.TensorProto.DataType.Value(match[1].upper())
        return onnx.helper.make_tensor_type_proto(code, None)


class CannotRun(ModelError):
    """Its text is ONNX Runtime's own reason."""


def trace(
    whole: WholeGraph,
    folder: Path,
    given: Sequence[Feed],
    others: Iterable[Feed],
    threads: int,
    seconds: float,
) -> Trace:
    """On all the `given` feeds, and on a few of the `others` that it accepts."""
    file = whole.write(folder, whole.source.output_names, {}, numbered=True)
    options, deadline = onnxruntime.SessionOptions(), time.monotonic() + seconds
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    feeds, runs_s, refusals = list[Feed](), list[float](), []

    def run(feed: Feed) -> None:
        runs_s.append(time_call(lambda: session.run(None, {x: feed[x] for x in file.inputs})))
        feeds.append(feed)

    try:
        types = _types(file.path, options)
        options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
        session = onnxruntime.InferenceSession(file.path, options, ["CPUExecutionProvider"])
        for feed in given:
            run(feed)
    except Exception as error:  # Its exceptions have no common base.
        raise CannotRun(brief(error)) from error
    for feed in others:
        try:
            run(feed)
        except Exception as error:
            refusals.append(error)
        if len(feeds) >= (_FEWEST_FEEDS if time.monotonic() > deadline else _MOST_FEEDS):
            break
    events = json.loads(Path(session.end_profiling()).read_bytes())
    if not feeds:
        raise CannotRun(brief(refusals[0]))
    if refusals:  # Their events would be taken for those of the other runs.
        return trace(whole, folder, feeds, (), threads, seconds)
    return Trace(feeds, runs_s, types, *_read_events(whole, events, len(feeds)))


def _types(path: Path, options: Any) -> dict[str, str]:
    """It tells only those of a model's ends, so here every value is an output."""
    model, shown = onnx.load(path, load_external_data=False), path.with_name("shown.onnx")
    known = {x.name for x in model.graph.output}
    names = (name for node in model.graph.node for name in node.output if name)
    model.graph.output.extend(onnx.ValueInfoProto(name=x) for x in names if x not in known)
    shown.write_bytes(model.SerializeToString())
    session = onnxruntime.InferenceSession(shown, options, ["CPUExecutionProvider"])
    return {x.name: x.type for x in (*session.get_inputs(), *session.get_outputs())}


def _read_events(
    whole: WholeGraph, events: Sequence[Any], runs: int
) -> tuple[dict[str, list[Shape]], list[float]]:
    shapes, times_s = defaultdict[str, list[Shape]](list), [0.0] * len(whole.nodes)
    for event in events:
        if not (match := re.fullmatch(r"#(\d+)_kernel_time", event["name"])):
            continue
        times_s[number := int(match[1])] += event["dur"] / 1e6 / runs
        names, found = list(filter(None, whole.nodes[number].output)), event["args"]
        if len(names) == len(found["output_type_shape"]):
            for name, typed in zip(names, found["output_type_shape"], strict=True):
                shapes[name] += map(tuple, typed.values())
    return {name: own for name, own in shapes.items() if len(own) == runs}, times_s
