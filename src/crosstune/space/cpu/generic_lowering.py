"""The half of the generic sketch that handles TVM's own definition of an operator."""

from __future__ import annotations

import math
import re
from contextlib import ExitStack
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import s_tir, tirx

from crosstune.arithmetic import round_up
from crosstune.kernel.types import Attribute, Kernel
from crosstune.space.cpu.builder import Builder, Expr

_SPATIAL = 0
_KERNEL_LAUNCH = 2


def describe(function: Any) -> tuple[dict[str, Attribute], int]:
    """A generic kernel's attributes for a PrimFunc, and about how many updates it makes."""
    stages, buffers = _parts(function)
    offsets = [0]
    for buffer in buffers:
        size = math.prod(int(n) for n in buffer.shape) * np.dtype(str(buffer.dtype)).itemsize
        offsets.append(offsets[-1] + round_up(size, 64) // 4)
    blocks = [_plain_block(stage) for stage in stages]
    attributes: dict[str, Attribute] = {
        "definition": tvm.ir.save_json(function),
        "stages": tuple(math.prod(_extents(_spatial(b)[:-1])) if b else 1 for b in blocks),
        "widths": tuple(math.prod(_extents(_spatial(b)[-1:])) if b else 1 for b in blocks),
        "scratch": tuple(offsets),
    }
    return attributes, sum(math.prod(_extents(b.iter_vars)) for b in blocks if b)


def _parts(function: Any) -> tuple[list[Any], list[Any]]:
    """The stages, and the buffers between them."""
    body, buffers = function.body, []
    if hasattr(body, "block") and not body.block.iter_vars:
        body, buffers = body.block.body, list(body.block.alloc_buffers)
    stages = list(body.seq) if isinstance(body, tirx.SeqStmt) else [body]
    if not all(isinstance(stage, tirx.For) or hasattr(stage, "block") for stage in stages):
        stages = [body]  # Declarations among the loops tie them together.
    return stages, buffers


def _plain_block(stage: Any) -> Any:
    """The block of a nest whose loops are the block's own axes, or None."""
    while isinstance(stage, tirx.For):
        stage = stage.body
    block = getattr(stage, "block", None)
    if block is None or not block.iter_vars or block.alloc_buffers or block.match_buffers:
        return None
    return block if all(axis.iter_type in (_SPATIAL, 2) for axis in block.iter_vars) else None


def _spatial(block: Any) -> list[Any]:
    return [axis for axis in block.iter_vars if axis.iter_type == _SPATIAL]


def _extents(axes: Any) -> list[int]:
    return [int(axis.dom.extent) for axis in axes]


def _serial(loop: Any) -> Any:
    """A parallel loop would call TVM's thread pool, which an artifact does not have."""
    return tirx.For(
        loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body, step=loop.step
    )


def emit_stage(b: Builder, kernel: Kernel, number: int, tasks: int | None) -> None:
    """`tasks` share the stage's rows. With None, there is a task for each element."""
    function = tvm.ir.load_json(kernel.attr("definition"))
    stages, buffers = _parts(function)
    scratch = (b.shared + offset for offset in kernel.attr("scratch")[:-1])
    homes = zip((*function.params, *buffers), (*b.inputs, b.output, *scratch), strict=True)
    for buffer, pointer in homes:
        if isinstance(offset := buffer.ty.elem_offset, tirx.Var):
            b.emit(tirx.Bind(offset, tirx.const(0, str(offset.ty.dtype))))
        b.alias(buffer, pointer)
    block = _plain_block(stages[number])
    if block is None:
        b.emit(tvm_ffi.structural_map(stages[number], (tirx.For, _serial)))
        return

    def bind(axis: Any, index: Expr) -> None:
        b.emit(tirx.Bind(axis.var, b.index(index).astype(axis.var.ty) + axis.dom.min))

    def nest(axes: list[Any], statement: Any) -> None:
        with b.scope(), ExitStack() as loops:
            for axis, extent in zip(axes, _extents(axes), strict=True):
                bind(axis, loops.enter_context(b.loop(0, extent)))
            b.emit(statement)

    spatial = _spatial(block)
    outer, last = (spatial[:-1], spatial[-1:]) if tasks else (spatial, [])
    items = math.prod(_extents(outer))
    with b.loop(*b.share(b.task, tasks or items, items)) as item:
        for axis, index in zip(outer, b.unravel(item, _extents(outer)), strict=True):
            bind(axis, index)
        if block.init is not None:
            nest(last, block.init)
        nest([axis for axis in block.iter_vars if axis.iter_type != _SPATIAL] + last, block.body)


def stage_as_c(kernel: Kernel, number: int, symbol: str) -> str:
    """TVM's CUDA for one element of a stage: a function's head and body, with no qualifiers."""
    builder = Builder(kernel, lanes=1)
    emit_stage(builder, kernel, number, None)
    # Lowered as for plain C, whose mathematical functions are the accurate ones.
    plain, target = tvm.target.Target("c"), tvm.target.Target({"kind": "cuda", "arch": "sm_80"})
    function = builder.function().with_attr({"global_symbol": symbol, "target": plain})
    function = lower(tvm.IRModule({symbol: function}))[symbol]
    function = function.with_attr({"calling_conv": _KERNEL_LAUNCH, "target": target})
    built = tvm.get_global_func("target.build.cuda")(tvm.IRModule({symbol: function}), target)
    text: str = built.inspect_source()
    return re.sub(r"alignas\(\d+\) ", "", text[text.rindex(f"void {symbol}(") :])


def lower(module: Any) -> Any:
    """Brings the definition's blocks and many-axis buffers down to the builder's level."""
    passes = [
        tirx.transform.ConvertSSA(),
        s_tir.transform.LowerInitBlock(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.LowerMatchBuffer(),
        s_tir.transform.LowerOpaqueBlock(),
        tirx.transform.FlattenBuffer(),
        tirx.transform.VectorizeLoop(False),
        tirx.transform.LowerIntrin(),
    ]
    return tvm.ir.transform.Sequential(passes)(module)
