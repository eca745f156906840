"""Inputs for the Hub's models, and PyTorch's outputs for them."""

import json
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from skimage import data, transform

from benchmarks.ranges import sentence_batches
from crosstune.frontend.architectures import load_pretrained, model_class

NAMES = (
    "google-bert/bert-base-uncased",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "microsoft/resnet-50",
    "facebook/dinov2-small",
    "facebook/detr-resnet-50",
    "facebook/wav2vec2-base-960h",
)


def _pixels(photograph: np.ndarray, *sides: int) -> np.ndarray:
    scaled = (transform.resize(photograph, sides) - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return np.ascontiguousarray(scaled.transpose(2, 0, 1)[None], "f")


def feeds_for(name: str) -> list[dict]:
    """Both text models share MiniLM's vocabulary."""
    if "detr" in name:
        mask = np.ones((1, 800, 1066), np.int64)
        return [{"pixel_values": _pixels(data.coffee(), 800, 1066), "pixel_mask": mask}]
    if "wav2vec2" in name:
        rng = np.random.default_rng(0)
        return [{"input_values": rng.standard_normal((1, n), "f")} for n in (24_000, 77_777)]
    if "bert" in name or "MiniLM" in name:
        return [*sentence_batches(1, 8, test=True), *sentence_batches(8, 16, test=True)]
    return [{"pixel_values": _pixels(x, 224, 224)} for x in (data.chelsea(), data.coffee())]


def pytorch_outputs(name: str, feed: dict, outputs: list[str]) -> list[np.ndarray]:
    path = Path(hf_hub_download(name, "config.json"))
    settings = json.loads(path.read_text())
    model = load_pretrained(path.parent, model_class(settings, name), settings)
    with torch.no_grad():
        result = model(**{key: torch.from_numpy(x) for key, x in feed.items()})
    return [result[output].numpy() for output in outputs]
