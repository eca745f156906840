"""Exports a causal model of `transformers` to ONNX, with past keys and values as inputs.

Its batch is 1, since each size that varies makes the export much slower.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from crosstune.arrays import write_arrays
from crosstune.frontend.architectures import load_pretrained, model_class, require_weights
from crosstune.frontend.pretrained import Axes, name_axes
from crosstune.frontend.pytorch_errors import refusing
from crosstune.frontend.recorded import RECORDED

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
    for name, example, result in zip(RECORDED, examples, results, strict=True):
        tensors = zip((*axes, *outputs), (*example, *result), strict=True)
        with (to / name).open("wb") as file:
            write_arrays(file, {name: x.contiguous().numpy() for name, x in tensors})
