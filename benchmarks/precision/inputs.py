"""Real inputs, in two sets that share no photograph and no topic: to calibrate on, and to test."""

import re
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from crosstune.frontend.source import Source

WALLPAPERS = Path("/usr/share/backgrounds/mate/nature")  # Debian's mate-backgrounds.
_SAMPLES = "astronaut chelsea coffee hubble_deep_field motorcycle_left rocket camera retina"
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's.


def _photographs(test: bool) -> list:
    import skimage
    from PIL import Image

    if not WALLPAPERS.exists():
        sys.exit(f"{WALLPAPERS} is missing. Install Debian's mate-backgrounds.")
    folder = Path(skimage.__file__).parent / "data"
    paths = [path for name in _SAMPLES.split() for path in sorted(folder.glob(f"{name}.*"))]
    paths += sorted(WALLPAPERS.glob("*.jpg"))
    images = [Image.open(path).convert("RGB") for path in paths[test::2]]
    for image in images:
        image.thumbnail((1200, 1200))
    return images


def crops(source: Source, count: int, test: bool) -> list[dict]:
    (spec,), images, rng = source.inputs, _photographs(test), np.random.default_rng(int(test))
    feeds = []
    for number in range(count):
        image = images[number % len(images)]
        side = rng.uniform(0.4, 1) * min(image.size)
        left, top = (rng.uniform(0, extent - side) for extent in image.size)
        crop = image.resize(spec.shape[:1:-1], box=(left, top, left + side, top + side))
        pixels = (np.asarray(crop) / 255 - _MEAN) / _DEVIATION
        feeds.append({spec.name: np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], "f")})
    return feeds


def sentences(source: Source, count: int, test: bool) -> list[dict]:
    """From Python's own help, as BERT's tokens. Each is one to five sentences, padded."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.enable_truncation(length := source.inputs[0].shape[1])
    tokenizer.enable_padding(length=length)
    text = " ".join(" ".join(topics[name].split()) for name in sorted(topics)[test::2])
    plain, rng = re.findall(r"[A-Z][a-z ,]{40,200}\.", text), np.random.default_rng(int(test))
    feeds = []
    for first in rng.choice(len(plain), count, replace=False):
        tokens = tokenizer.encode(" ".join(plain[first : first + rng.integers(1, 6)]))
        rows = tokens.ids, tokens.attention_mask, tokens.type_ids
        feeds.append({x.name: np.array([row]) for x, row in zip(source.inputs, rows, strict=True)})
    return feeds


def real_inputs(source: Source, count: int, test: bool) -> list[dict]:
    return (crops if source.inputs[0].dtype == "float32" else sentences)(source, count, test)
