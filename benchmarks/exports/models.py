"""The models, each with its example inputs by name. Those for images have seeded weights."""

from functools import partial
from pathlib import Path

import torch
import transformers as hub

from benchmarks.exports.convnets import Detector, UNet

EXPORTERS = ("dynamo", "torchscript")

_TOKENS = 128


class FirstOutput(torch.nn.Module):
    def __init__(self, inner: torch.nn.Module, names: list[str], **settings) -> None:
        super().__init__()
        self.inner, self.names, self.settings = inner, names, settings

    def forward(self, *tensors):
        return self.inner(**dict(zip(self.names, tensors, strict=True)), **self.settings)[0]


def _text(kind: type, name: str, segments: bool = False, **settings):
    mask = (torch.arange(_TOKENS) < _TOKENS - 9).long()[None]
    inputs = {"input_ids": torch.randint(5, 1000, (1, _TOKENS)), "attention_mask": mask}
    inputs |= {"token_type_ids": torch.zeros_like(mask)} if segments else {}
    return FirstOutput(kind.from_pretrained(name), list(inputs), **settings), inputs


def _image(module: torch.nn.Module, size: int):
    """Its batch norms see one batch, which keeps activations at a scale that a check can judge."""
    for part in module.modules():
        if isinstance(part, torch.nn.BatchNorm2d):
            part.reset_parameters()
            part.momentum = None
    with torch.no_grad():
        module.train()(torch.randn(2, 3, size, size))
    return module, {"image": torch.randn(1, 3, size, size)}


def _classifier(config: hub.PretrainedConfig):
    config.num_labels = 1000
    model = hub.AutoModelForImageClassification.from_config(config)
    return _image(FirstOutput(model, ["pixel_values"]), 224)


_VIT = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536}
_B0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280, "image_size": 224}
_EMBEDDER = partial(_text, hub.AutoModel)
MODELS = {
    "all-MiniLM-L6-v2": partial(_EMBEDDER, "sentence-transformers/all-MiniLM-L6-v2", True),
    "all-mpnet-base-v2": partial(_EMBEDDER, "sentence-transformers/all-mpnet-base-v2"),
    "ms-marco-MiniLM-L6-v2": partial(
        _text, hub.AutoModelForSequenceClassification, "cross-encoder/ms-marco-MiniLM-L6-v2", True
    ),
    "DistilGPT-2": partial(
        _text, hub.AutoModelForCausalLM, "distilbert/distilgpt2", use_cache=False
    ),
    "T5-small-encoder": partial(_text, hub.T5EncoderModel, "google-t5/t5-small"),
    "ViT-S": lambda: _classifier(hub.ViTConfig(**_VIT)),
    "EfficientNet-B0": lambda: _classifier(hub.EfficientNetConfig(**_B0, drop_connect_rate=0.0)),
    "ConvNeXt-T": lambda: _classifier(hub.ConvNextConfig(layer_scale_init_value=0.5)),
    "U-Net": lambda: _image(UNet(), 256),
    "YOLO-style": lambda: _image(Detector(), 640),
}


def exported(name: str, folder: Path) -> dict[str, Path]:
    """A file from each exporter. They are kept, and made only once."""
    paths = {exporter: folder / f"{name}-{exporter}.onnx" for exporter in EXPORTERS}
    if not all(path.exists() for path in paths.values()):
        torch.manual_seed(0)
        module, inputs = MODELS[name]()
        for exporter, path in paths.items():
            settings = {
                "input_names": list(inputs),
                "dynamo": exporter == "dynamo",
                "verbose": False,
            }
            with torch.no_grad():
                torch.onnx.export(module.eval(), tuple(inputs.values()), path, **settings)
    return paths
