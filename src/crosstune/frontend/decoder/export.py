"""Exports a causal model of `transformers` to ONNX, with past keys and values as inputs.

Its batch is 1, since each size that varies makes the export much slower.
"""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import torch
import transformers

from crosstune.arrays import write_arrays
from crosstune.errors import ModelError
from crosstune.frontend.architectures import load_pretrained, model_class, require_weights
from crosstune.frontend.decoder.folder import SETTINGS, Folder
from crosstune.frontend.export_cache import REFUSAL
from crosstune.frontend.pretrained import Axes, name_axes
from crosstune.frontend.pytorch_errors import refusing
from crosstune.frontend.recorded import RECORDED
from crosstune.frontend.walks import nodes_behind
from crosstune.worker import end_with

_MICROSOFT = "com.microsoft"
_SIZES = (5, 7), (9, 3)  # The new tokens and the past ones, of each recorded run.


class _WithPast(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        (tokens, mask, positions), past = tensors[:3], tensors[3:]
        cache = transformers.DynamicCache(zip(past[::2], past[1::2], strict=True))
        result = self.model(
            input_ids=tokens,
            attention_mask=mask,
            position_ids=positions,
            past_key_values=cache,
            use_cache=True,
        )
        return result.logits, *_held(result.past_key_values)


def _held(cache: Any) -> list[torch.Tensor]:
    return [x for layer in cache.layers for x in (layer.keys, layer.values)]


def _example(model: Any, new: int, past: int) -> tuple[torch.Tensor, ...]:
    generator, length = torch.Generator().manual_seed(0), past + new
    tokens = torch.randint(model.config.vocab_size, (1, length), generator=generator)
    cache = transformers.DynamicCache()
    model(input_ids=tokens[:, :past], past_key_values=cache, use_cache=True)
    positions = torch.arange(past, length)[None]
    tensors = tokens[:, past:], torch.ones_like(tokens), positions, *_held(cache)
    return tuple(x.clone(memory_format=torch.contiguous_format) for x in tensors)


def _cache_names(prefix: str, past: Sequence[object]) -> list[str]:
    return [f"{prefix}.{n // 2}.{('key', 'value')[n % 2]}" for n in range(len(past))]


def _without_transposes(path: Path) -> None:
    """ONNX Runtime would copy each layer's weights in every run of the check."""
    model = onnx.load(path, load_external_data=False)
    graph = model.graph
    matrices = {x.name for x in graph.initializer if len(x.dims) == 2}
    turns = (x for x in graph.node if x.op_type == "Transpose" and x.input[0] in matrices)
    sources = {
        x.output[0]: x.input[0] for x in turns if [list(y.ints) for y in x.attribute] != [[0, 1]]
    }
    for node in graph.node:
        del node.metadata_props[:]  # Stack traces, which are most of the file.
        if node.op_type == "MatMul" and node.input[1] in sources:
            node.op_type, node.domain, node.input[1] = (
                "FusedMatMul",
                _MICROSOFT,
                sources[node.input[1]],
            )
            node.attribute.append(onnx.helper.make_attribute("transB", 1))
    nodes, _ = nodes_behind(graph, [x.name for x in graph.output])
    ends = graph.input, graph.output, graph.initializer
    model.graph.CopyFrom(onnx.helper.make_graph(nodes, graph.name, *ends))
    model.opset_import.append(onnx.helper.make_opsetid(_MICROSOFT, 1))
    path.write_bytes(model.SerializeToString())


def export_causal(folder: Path, settings: dict[str, Any], label: str, to: Path) -> None:
    kind = model_class(settings, label)
    with refusing(label, "transformers cannot load it"):
        module = _WithPast(load_pretrained(folder, kind, settings)).eval()
    with refusing(label, "PyTorch cannot run it with a cache"), torch.no_grad():
        examples = [_example(module.model, *sizes) for sizes in _SIZES]
        results = [module(*example) for example in examples]
    require_weights(results[0], kind, label)
    past = examples[0][3:]
    axes: Axes = {
        "input_ids": [1, "length"],
        "attention_mask": [1, "total_length"],
        "position_ids": [1, "length"],
    }
    for name, x in zip(_cache_names("past_key_values", past), past, strict=True):
        axes[name] = [1, x.shape[1], "past_length", x.shape[3]]
    outputs, path = ["logits", *_cache_names("present", past)], to / "model.onnx"
    varying = tuple(
        {n: torch.export.Dim.AUTO for n, dim in enumerate(own) if isinstance(dim, str)}
        for own in axes.values()
    )
    with refusing(label, "PyTorch cannot export it to ONNX"), torch.no_grad():
        program = torch.export.export(module, examples[0], dynamic_shapes=(varying,))
        # The optimiser would hold a second copy of every weight, and untie the embedding.
        options: dict[str, Any] = {"verbose": False, "external_data": True, "optimize": False}
        torch.onnx.export(program, f=path, input_names=list(axes), output_names=outputs, **options)
    name_axes(path, axes)
    _without_transposes(path)
    for name, example, result in zip(RECORDED, examples, results, strict=True):
        tensors = zip((*axes, *outputs), (*example, *result), strict=True)
        with (to / name).open("wb") as file:
            write_arrays(file, {name: x.contiguous().numpy() for name, x in tensors})


def _main(folder: str, label: str, to: str, parent: str) -> None:
    end_with(int(parent))
    gc.set_threshold(50_000)
    try:
        export_causal(Path(folder), Folder(Path(folder), label).json(SETTINGS), label, Path(to))
    except ModelError as error:
        Path(to, REFUSAL).write_text(str(error), "utf-8")
    os._exit(0)  # Taking all of it apart would take seconds.


if __name__ == "__main__":
    _main(*sys.argv[1:])
