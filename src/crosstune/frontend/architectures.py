"""Builds a repository's model from the classes of `transformers`, and loads its weights.

No code from the repository is run, and nothing is unpickled.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from crosstune.arrays import Array
from crosstune.errors import ModelError
from crosstune.frontend.configuration import with_whole_numbers

# Detectors name a ResNet of the timm library as their backbone. `transformers` has the same one.
_RESNETS = {
    "resnet18": ("basic", [2, 2, 2, 2]),
    "resnet34": ("basic", [3, 4, 6, 3]),
    "resnet50": ("bottleneck", [3, 4, 6, 3]),
    "resnet101": ("bottleneck", [3, 4, 23, 3]),
    "resnet152": ("bottleneck", [3, 8, 36, 3]),
}
_TIMM_NAMES = {"conv": "convolution", "bn": "normalization"}


def model_class(settings: dict[str, Any], label: str) -> Any:
    names, kind = settings.get("architectures") or [], settings.get("model_type")
    found = getattr(transformers, str(names[0]), None) if names else None
    if not names and kind in transformers.CONFIG_MAPPING:
        found = transformers.MODEL_MAPPING.get(transformers.CONFIG_MAPPING[kind], None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise ModelError(
            f"{label}: transformers {transformers.__version__} does not know its architecture, "
            f"{names[0] if names else kind}, and a repository's own code is never run. Upgrade "
            "transformers, or load the model yourself and pass it to `crosstune.tune`."
        )
    if "quantization_config" in settings:
        raise ModelError(
            f"{label}: its weights are quantised for another runtime. Name the repository that it "
            "was made from, and add --precision."
        )
    return found


def load_pretrained(folder: Path, kind: Any, settings: dict[str, Any]) -> Any:
    """A weight that the files lack is NaN, so that it shows if an output depends on it."""
    settings, names = _without_timm(settings)
    model, report = kind.from_pretrained(
        folder,
        config=kind.config_class.from_dict(_with_counts(settings, kind.config_class)),
        dtype=torch.float32,
        attn_implementation="eager",
        key_mapping=names or None,
        local_files_only=True,
        output_loading_info=True,
        trust_remote_code=False,
        use_safetensors=True,
    )
    for name, weight in model.state_dict().items():
        if name in report["missing_keys"] and weight.is_floating_point():
            weight.fill_(math.nan)
    return model.eval()


def fresh_copy(model: Any) -> Any:
    """Returns a copy that shares the weights, for one run.

    A run can change a model for good. BigBird gives up its sparse attention on a short input.
    """
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def fix_angles(model: Any, kinds: Collection[str]) -> int | None:
    """Makes rotary embeddings of these kinds keep the frequencies that they have for short inputs.

    They choose others by the values of the positions, which a trace cannot follow. Returns the
    length up to which the model is unchanged, or None if it has no such embedding.
    """
    limits = []
    for module in model.modules():
        if not (types := getattr(module, "rope_type", None)) or not hasattr(module, "config"):
            continue
        is_by_layer = isinstance(types, dict)
        for layer, kind in types.items() if is_by_layer else [(None, types)]:
            if kind not in kinds:
                continue
            rope = module.config.rope_parameters
            settings = rope[layer] if is_by_layer else rope
            original = settings["original_max_position_embeddings"] if kind == "longrope" else None
            limits.append(int(original or module.config.max_position_embeddings))
            module.rope_type = module.rope_type | {layer: "default"} if is_by_layer else "default"
    return min(limits, default=None)


def require_weights(outputs: Iterable[Array], kind: Any, label: str) -> None:
    if any(np.isnan(x).any() for x in outputs):
        raise ModelError(
            f"{label}: its files lack weights that {kind.__name__} needs. Load the model yourself, "
            "and pass it to `crosstune.tune`."
        )


def _with_counts(settings: dict[str, Any], config_class: Any) -> dict[str, Any]:
    """`transformers` rejects 600.0 for a setting that it declares as an int."""
    counts = {name for name in settings if type(getattr(config_class, name, None)) is int}
    return settings | {name: with_whole_numbers(settings[name]) for name in counts}


def _without_timm(settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The settings, and patterns that rename the weights to match."""
    is_plain = not (settings.get("dilation") or settings.get("backbone_config"))
    if not (is_plain and settings.get("backbone") in _RESNETS):
        return settings, {}
    layer_type, depths = _RESNETS[settings["backbone"]]
    widths = [n * (4 if layer_type == "bottleneck" else 1) for n in (64, 128, 256, 512)]
    backbone = transformers.ResNetConfig(
        depths=depths, hidden_sizes=widths, layer_type=layer_type, out_indices=[1, 2, 3, 4]
    )
    old, new, names = r"backbone\.(?:conv_encoder\.)?model\.", "backbone.model.", {}
    for number, (short, long) in enumerate(_TIMM_NAMES.items()):
        names[rf"{old}{short}1\."] = f"{new}embedder.embedder.{long}."
        for stage, depth in enumerate(depths):
            for block in range(depth):
                theirs = rf"{old}layer{stage + 1}\.{block}\."
                ours = f"{new}encoder.stages.{stage}.layers.{block}."
                names[rf"{theirs}downsample\.{number}\."] = f"{ours}shortcut.{long}."
                for n in range(3):
                    names[rf"{theirs}{short}{n + 1}\."] = f"{ours}layer.{n}.{long}."
    kept = {name: x for name, x in settings.items() if "backbone" not in name}
    return kept | {"backbone_config": backbone}, names
