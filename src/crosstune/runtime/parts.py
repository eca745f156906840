"""The parts of a model that is shared with ONNX Runtime, and a run through them."""

from __future__ import annotations

import ctypes
import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..errors import ArtifactError, UsageError
from .artifact import GRAPH, GRAPH_DATA, ArtifactReader
from .cpu_engine import CpuEngine
from .model import Model
from .native_executor import engine_of

Values = Mapping[str, Any]
Content = Callable[[], bytes | memoryview]

_MOST_RUNS = 1000


class GraphRunner:
    """Runs an ONNX graph in ONNX Runtime. It opens a session when first needed in each process."""

    def __init__(self, graph: Content, data: Content, threads: int, is_alone: bool) -> None:
        """Unless the graph is the whole model (`is_alone`), its threads sleep after each run."""
        self._graph, self._data, self.threads, self._is_alone = graph, data, threads, is_alone
        self._session: Any = None
        self._process = 0

    def open(self) -> Any:
        try:
            from .exact_session import exact_session
            from .without_telemetry import onnxruntime
        except ImportError:
            raise ArtifactError(
                "a part of it runs in ONNX Runtime, which is not installed. Run `pip install "
                "onnxruntime`"
            ) from None
        graph, data = bytes(self._graph()), self._data()

        def new_options() -> Any:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = self.threads, 4
            if not self._is_alone:
                options.add_session_config_entry("session.force_spinning_stop", "1")
            if data:
                options.add_external_initializers_from_files_in_memory(
                    [GRAPH_DATA], [data], [len(data)]
                )
            return options

        try:
            session = exact_session(graph, new_options)
        except ArtifactError:
            raise
        except Exception as error:  # Its exceptions have no common base.
            raise ArtifactError(
                f"ONNX Runtime {onnxruntime.__version__} cannot open its part ({brief(error)}). "
                "Upgrade onnxruntime"
            ) from None
        self._abandon_if_inherited()
        self._session, self._process = session, os.getpid()
        return session

    def _abandon_if_inherited(self, process: Callable[[], int] = os.getpid) -> None:
        """Leaks a session from before a fork. Closing it would wait for threads that are gone."""
        if self._session is not None and self._process != process():
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._session))

    def __del__(self) -> None:
        self._abandon_if_inherited()

    def __call__(self, feed: Values) -> list[Any]:
        session = self._session if self._process == os.getpid() else self.open()
        try:
            outputs: list[Any] = session.run(None, feed)
        except Exception as error:
            raise UsageError(f"ONNX Runtime refuses these inputs: {brief(error)}") from None
        return outputs


def stored_graph(
    artifact: ArtifactReader, folder: str, threads: int, shared: bool | None, is_alone: bool
) -> GraphRunner:
    """Returns a runner of the ONNX graph in one of the artifact's folders."""
    graph, data = (artifact.deferred(folder + name, shared) for name in (GRAPH, GRAPH_DATA))
    return GraphRunner(graph, data, threads, is_alone)


def brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300]


class Part(NamedTuple):
    """Native code, an ONNX graph or both. Then the graph takes the calls that the code refuses."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    native: Model | None
    graph: GraphRunner | None

    def run(self, feed: Values) -> list[Any]:
        if self.native:
            try:
                return self.native.run(None, feed)
            except UsageError:
                if not self.graph:
                    raise
        assert self.graph
        return self.graph(feed)


class Pipeline:
    """Runs parts in order, and hands values from one to the next by name."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        engines = (engine_of(part.native) for part in parts if part.native)
        engine = next((x for x in engines if isinstance(x, CpuEngine)), None)
        # What comes before each part. Our threads make way only where ONNX Runtime has its own.
        self._before = [
            engine.rest if engine and not x.native and x.graph and x.graph.threads > 1 else None
            for x in parts
        ]

    def run(self, feed: Values, times_s: list[float] | None = None) -> dict[str, Any]:
        """Returns the feed and all the parts' outputs. Appends each part's time to `times_s`."""
        values = dict(feed)
        for part, before in zip(self.parts, self._before, strict=True):
            start = time.perf_counter()
            if before:
                before()
            outputs = part.run({name: values[name] for name in part.inputs})
            values.update(zip(part.outputs, outputs, strict=True))
            if times_s is not None:
                times_s.append(time.perf_counter() - start)
        return values

    def part_times_s(self, feed: Values, seconds: float) -> list[float]:
        """Returns each part's median time over some runs, after one run that is not counted."""
        self.run(feed)
        runs: list[list[float]] = []
        deadline = time.monotonic() + seconds
        while not runs or (time.monotonic() < deadline and len(runs) < _MOST_RUNS):
            runs.append([])
            self.run(feed, runs[-1])
        return list(map(statistics.median, zip(*runs, strict=True)))
