"""Puts the chosen programs back into a network, and writes the artifact."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from crosstune.arrays import Array
from crosstune.compiler import toolchain
from crosstune.compiler.artifact_writer import ArtifactWriter
from crosstune.compiler.backends import BACKENDS
from crosstune.compiler.plan import write_plan
from crosstune.dtypes import HALVES, itemsize
from crosstune.graph.network import KernelCall, Network
from crosstune.graph.views import Buffer, View
from crosstune.kernel.dots import extensions_of
from crosstune.kernel.types import Kernel, operand_bytes
from crosstune.records import codec
from crosstune.records.types import Candidate, Device
from crosstune.runtime.architectures import overlaps_kernels
from crosstune.runtime.artifact import ARENA, FIRST_INPUT, WEIGHTS
from crosstune.runtime.manifest import Accuracy
from crosstune.space.candidates import phase_symbols, plan_for
from crosstune.space.cpu.work import Work
from crosstune.space.sketch import Demand, Packing, Phase, Program
from crosstune.version import __version__

if TYPE_CHECKING:
    from crosstune.frontend.source import Source


_Constant = tuple[Buffer, Packing | None]


class Variant(NamedTuple):
    """The model at one set of shapes."""

    source: Source
    network: Network
    samples: Mapping[str, Array]  # Made up. The artifact keeps some, so these are never the user's.


def write_artifact(
    file: IO[bytes],
    variants: Sequence[Variant],
    device: Device,
    winners: Mapping[Kernel, Candidate],
    objects: Sequence[bytes],
    checked_against: str | None = None,
    accuracy: Accuracy | None = None,
    history: Mapping[str, Any] | None = None,
) -> None:
    """`objects` holds the winners' code. It is published only if it matches `checked_against`."""
    plans = {k: plan_for(k, device, candidate) for k, candidate in winners.items()}
    programs = {kernel: plan.program() for kernel, plan in plans.items()}
    # In order of use, so that a run streams through them once.
    constants = dict.fromkeys(
        (view.buffer, packing)
        for variant in variants
        for call in variant.network.calls
        for view, packing in _operands(call, programs)
        if view.buffer.kind == "constant"
    )
    kernels = []
    for kernel, candidate in winners.items():
        phases, work = programs[kernel].phases, plans[kernel].work()
        named = zip(phase_symbols(kernel, candidate, len(phases)), phases, strict=True)
        kernels.append(
            {
                "kernel": codec.encode_kernel(kernel),
                "candidate": codec.encode_candidate(candidate),
                "phases": [_launch(symbol, phase) for symbol, phase in named],
                **_demands(kernel, work, programs[kernel].packings),
            }
        )
    with ArtifactWriter(file) as writer:
        packed = (_packed(*constant) for constant in constants)
        offsets = dict(zip(constants, writer.write_weights(packed, len(variants) > 1), strict=True))
        entries, arenas = zip(*(_entry(x, programs, offsets) for x in variants), strict=True)
        name = variants[0].source.name
        shared_floats = max((program.shared_floats for program in programs.values()), default=0)
        manifest = {
            "crosstune": __version__,
            "model": Path(name).name if Path(name).exists() else name,
            "target": "+".join([device.isa, *sorted(set().union(*map(extensions_of, winners)))]),
            "threads": device.threads if device.kind == "cpu" else 1,
            "checked_against": checked_against,
            "device": codec.encode_device(device),
            "arena_bytes": max(arenas) + 4 * shared_floats,
            "local_bytes": 4 * max((p.local_floats for p in programs.values()), default=0),
            "kernels": kernels,
            "variants": entries,
        }
        if device.kind == "gpu":
            manifest |= BACKENDS["gpu"].versions() | {"overlaps": overlaps_kernels(device.isa)}
            library = BACKENDS["gpu"].link(device, objects)
        else:
            code, manifest["plan"] = write_plan(manifest, writer.checksum)
            library = toolchain.model_library(device.isa, code, objects)
        if metadata := variants[0].source.metadata:
            manifest["metadata"] = metadata
        if accuracy and accuracy != Accuracy():
            manifest["accuracy"] = accuracy._asdict()
        kept = {
            (v, n): variant.samples[x.name]
            for v, variant in enumerate(variants)
            for n, x in enumerate(variant.source.inputs)
            if x.dtype not in ("float32", *HALVES)
        }
        writer.finish(manifest, library, kept, history)


def _operands(
    call: KernelCall, programs: Mapping[Kernel, Program]
) -> list[tuple[View, Packing | None]]:
    packings = programs[call.kernel].packings
    return [(call.output, None), *((x, packings.get(i)) for i, x in enumerate(call.inputs))]


def _entry(
    variant: Variant, programs: Mapping[Kernel, Program], weight_offsets: Mapping[_Constant, int]
) -> tuple[dict[str, Any], int]:
    """Its part of the manifest, and the bytes of its activations."""
    source, network, _ = variant
    arena_offsets, arena_bytes = network.plan_memory()

    def address(view: View, packing: Packing | None) -> tuple[int, int]:
        buffer = view.buffer
        if buffer.kind == "constant":
            return WEIGHTS, weight_offsets[buffer, packing] + view.offset_bytes
        if buffer.kind == "arena":
            return ARENA, arena_offsets[buffer] + view.offset_bytes
        first = FIRST_INPUT + (len(source.inputs) if buffer.kind == "output" else 0)
        return first + buffer.number, view.offset_bytes

    numbers = {kernel: number for number, kernel in enumerate(programs)}
    calls = [
        {
            "kernel": numbers[call.kernel],
            "addresses": [(ARENA, arena_bytes), *(address(*x) for x in _operands(call, programs))],
            **_index_error(source, call),
        }
        for call in network.calls
    ]
    inputs = [
        {"name": x.name, "shape": x.shape, "dtype": x.dtype}
        | ({} if x.fixed is None else {"fixed": x.fixed})
        for x in source.inputs
    ]
    outputs = [
        {"name": name, "shape": shape, "dtype": dtype}
        for name, (shape, dtype) in zip(source.output_names, network.outputs, strict=True)
    ]
    written = {call.output.buffer: done for done, call in enumerate(network.calls, 1)}
    probes = [
        {"name": name, "after": written.get(view.buffer, 0), "address": address(view, None)}
        | {"shape": view.shape, "strides": view.strides, "stored": view.dtype, "dtype": dtype}
        for name, (view, dtype) in network.probes.items()
    ]
    entry = {"inputs": inputs, "outputs": outputs, "calls": calls}
    return entry | ({"probes": probes} if probes else {}), arena_bytes


def _launch(symbol: str, phase: Phase) -> list[str | int]:
    return [symbol, phase.tasks, *((phase.threads, phase.shared_bytes) if phase.threads else ())]


def _demands(kernel: Kernel, work: Demand, packings: Mapping[int, Packing]) -> dict[str, int]:
    """What a profile sets against a CPU's peaks, for one call."""
    if not isinstance(work, Work):
        return {}
    weights = operand_bytes(kernel, constant=True)
    for number, packing in packings.items():
        weight = kernel.inputs[number]
        weights += 4 * packing.floats - weight.span * itemsize(weight.dtype)
    activations = operand_bytes(kernel, constant=False)
    if kernel.op == "gather":  # It reads only the rows that it copies.
        weights, activations = 0, 8 * math.prod(kernel.output.shape)
    return {
        "vector_ops": int(work.useful_ops),
        "weight_bytes": weights,
        "activation_bytes": activations,
    }


def _packed(buffer: Buffer, packing: Packing | None) -> Array:
    assert buffer.value is not None
    return packing(buffer.value) if packing else buffer.value


def _index_error(source: Source, call: KernelCall) -> dict[str, Any]:
    if call.kernel.op != "gather":
        return {}
    names = " and ".join(repr(source.inputs[number].name) for number in call.index_sources)
    if call.error:
        return {"index_error": f"With this input {names}, {call.error}."}
    extent = call.kernel.inputs[0].shape[1]
    return {
        "index_error": f"An index from input {names} is out of range: it looks up one of "
        f"{extent} entries, so keep it from {-extent} to {extent - 1}."
    }
