"""Exports a repository's safetensors model to ONNX, once, and keeps that in the cache."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import torch

from crosstune.arrays import write_arrays
from crosstune.errors import ModelError, UsageError
from crosstune.frontend.configuration import TOKENS, Configuration
from crosstune.frontend.export_cache import cached_export
from crosstune.frontend.pytorch_errors import refusing
from crosstune.frontend.recorded import RECORDED
from crosstune.kernel.types import Shape

_AXES = {
    **dict.fromkeys((*TOKENS, "input_values"), ("batch", "length", "")),
    "decoder_input_ids": ("batch", "decoder_length"),
    "input_features": ("batch", "", ""),
    "pixel_values": ("batch", "", "height", "width"),
    "pixel_mask": ("batch", "height", "width"),
}
_SIDES = "height", "width"

Axes = dict[str, list[int | str]]  # For each input, a fixed extent or a name for each axis.


def exported(
    folder: Path, configuration: Configuration, shapes: Mapping[str, Shape], label: str
) -> Path:
    """`folder` has its files. An image's sides are fixed in the export unless they are ranges."""
    usual = configuration.usual_shapes()
    sides = shapes.get("pixel_values", usual.get("pixel_values", ()))[2:]
    key = configuration.preprocessor, sorted(shapes.items())
    export = partial(_export, folder, configuration, dict(shapes) | usual, sides, label)
    return cached_export(folder, key, export, label)


class _Plain(torch.nn.Module):
    """It takes tensors in order, and gives those of the model's outputs that are tensors."""

    def __init__(self, model: Any, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self.names = model, names
        self.options = {"use_cache": False} if hasattr(model.config, "use_cache") else {}

    def named(self, tensors: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        outputs = self.model(**dict(zip(self.names, tensors, strict=True)), **self.options)
        return {name: x for name, x in outputs.items() if torch.is_tensor(x)}

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.named(tensors).values())


def _export(
    folder: Path,
    configuration: Configuration,
    shapes: Mapping[str, Sequence[Any]],
    sides: Sequence[Any],
    label: str,
    to: Path,
) -> None:
    # Slow to import.
    from crosstune.frontend.architectures import load_pretrained, model_class, require_weights

    kind = model_class(configuration.model, label)
    with refusing(label, "transformers cannot load it"):
        model = load_pretrained(folder, kind, configuration.model)
    names = _input_names(model, configuration)
    axes = _axes(names, shapes, sides, label)
    module, sizes = _Plain(model, names).eval(), _example_sizes(axes, shapes)
    # The second has other sizes than the export saw, and a batch of one.
    examples = [_example(axes, own, model.config) for own in sizes]
    with refusing(label, "PyTorch cannot run it"), torch.no_grad():
        results = list(map(module.named, examples))
    require_weights(results[0].values(), kind, label)
    varying = [
        {n: torch.export.Dim.AUTO for n, dim in enumerate(own) if isinstance(dim, str)}
        for own in axes.values()
    ]
    path, ends = to / "model.onnx", {"input_names": names, "output_names": list(results[0])}
    with refusing(label, "PyTorch cannot export it to ONNX"), torch.no_grad():
        program = torch.export.export(module, examples[0], dynamic_shapes=(tuple(varying),))
        options: dict[str, Any] = {"verbose": False, "external_data": True, **ends}
        torch.onnx.export(program, f=path, **options)
    name_axes(path, axes)
    for name, example, result in zip(RECORDED, examples, results, strict=True):
        tensors = dict(zip(names, example, strict=True)) | result
        with (to / name).open("wb") as file:
            write_arrays(file, {name: x.contiguous().numpy() for name, x in tensors.items()})


def _input_names(model: Any, configuration: Configuration) -> list[str]:
    """Those that its tokenizer or its preprocessor gives."""
    config, main = model.config, model.main_input_name
    has_text = main == "input_ids"
    wanted = {
        main: True,
        "attention_mask": has_text or configuration.preprocessor.get("return_attention_mask"),
        "token_type_ids": has_text and getattr(config, "type_vocab_size", 0) > 1,
        "pixel_values": main == "pixel_values" or hasattr(config, "vision_config"),
        "pixel_mask": main == "pixel_values",
        "decoder_input_ids": config.is_encoder_decoder and model.can_generate(),
    }
    taken = inspect.signature(model.forward).parameters
    return [name for name, is_wanted in wanted.items() if is_wanted and name in taken]


def _axes(
    names: Sequence[str], shapes: Mapping[str, Sequence[Any]], sides: Sequence[Any], label: str
) -> Axes:
    if not names or names[0] not in _AXES:
        raise ModelError(
            f"{label}: it is no model of text, images or sound that is known. Load it yourself, "
            "and pass it to `crosstune.tune` with example inputs."
        )
    fixed = {name: n for name, n in zip(_SIDES, sides, strict=False) if isinstance(n, int)}
    axes: Axes = {}
    for name in names:
        shape = shapes.get(name) or shapes.get("pixel_values" if "pixel" in name else names[0])
        if not shape or (name in shapes and not 2 <= len(shape) <= len(_AXES[name])):
            raise UsageError(
                f"{label}: the sizes of {name} are not known. Give them with --shape {name}=..."
            )
        pairs = zip(_AXES[name], shapes.get(name) or shape[: len(_AXES[name])], strict=False)
        axes[name] = [fixed.get(dim, dim) if dim else extent for dim, extent in pairs]
    if "input_ids" in axes and "pixel_values" in axes:
        axes["pixel_values"][0] = "images"
    return axes


def _example_sizes(axes: Axes, shapes: Mapping[str, Sequence[Any]]) -> list[dict[str, int]]:
    """Small and unlike one another, or the exporter would take them for constants or for equal."""
    least = {
        dim: extent.start if isinstance(extent, range) else extent
        for name, own in axes.items()
        for dim, extent in zip(own, shapes.get(name, ()), strict=False)
        if isinstance(dim, str) and (dim in _SIDES or name == "input_values")
    }
    first = {"length": 11, "decoder_length": 5, "images": 3} | least | {"batch": 2}
    first |= {dim: first[dim] + 32 * n for n, dim in enumerate(_SIDES, 1) if dim in first}
    return [first, {dim: n + n // 3 for dim, n in first.items()} | {"batch": 1}]


def _example(axes: Axes, sizes: Mapping[str, int], config: Any) -> tuple[torch.Tensor, ...]:
    generator, tensors = torch.Generator().manual_seed(0), []
    for name, own in axes.items():
        shape = [sizes[dim] if isinstance(dim, str) else dim for dim in own]
        if name.endswith("input_ids"):
            count = (text := config.get_text_config()).vocab_size
            x = torch.randint(count // 4, count // 2, shape, generator=generator)
            if isinstance(end := getattr(text, "eos_token_id", None), int):  # Some heads need it.
                x[:, -1] = end
        elif name.endswith(("_mask", "_ids")):
            x = torch.ones(shape, dtype=torch.int64)
            x[1:, ..., -2:] = 0
        else:
            x = torch.randn(shape, generator=generator)
        tensors.append(x)
    return tuple(tensors)


def name_axes(path: Path, axes: Axes) -> None:
    """The exporter makes up a name for each input's axis, which would not tie them together."""
    model, names = onnx.load(path, load_external_data=False), dict[str, str]()
    for value in model.graph.input:
        for dim, name in zip(value.type.tensor_type.shape.dim, axes[value.name], strict=True):
            names |= {dim.dim_param: str(name)} if dim.dim_param else {}
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in names:
                dim.dim_param = names[dim.dim_param]
    path.write_bytes(model.SerializeToString())
