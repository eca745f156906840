"""A YOLO-style detector with seeded weights, and the two usual ways to pick its boxes."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks.exports.convnets import Detector

SIDE, _MOST_BOXES, _CANDIDATES = 640, 300, 200


class _Suppression(torch.autograd.Function):
    @staticmethod
    def forward(context, boxes, scores, *settings):
        return torch.zeros(5, 3, dtype=torch.int64)  # Only the exporter's trace runs it.

    @staticmethod
    def symbolic(graph, *inputs):
        return graph.op("NonMaxSuppression", *inputs)


class _Head(nn.Module):
    def __init__(self, detector: nn.Module, threshold: float | None) -> None:
        super().__init__()
        self.detector, self.threshold = detector, threshold

    def forward(self, image):
        boxes, scores = (x.transpose(1, 2) for x in self.detector(image))
        if self.threshold is None:
            anchors = scores.amax(2).topk(_MOST_BOXES)[1][0]
            best, places = scores[:, anchors].flatten(1).topk(_MOST_BOXES)
            return boxes[:, anchors[places[0] // 80]], best, places % 80
        best, labels = scores.max(2)
        settings = (torch.tensor([x]) for x in (_MOST_BOXES, 0.45, self.threshold))
        kept = _Suppression.apply(boxes, best[:, None], *settings)[:, 2]
        return boxes[:, kept], best[:, kept], labels[:, kept]


def image_feed(seed: int) -> dict:
    return {"image": np.random.default_rng(seed).random((1, 3, SIDE, SIDE), "f")}


def exported(path: Path, suppresses: bool) -> str:
    """Its norms are set on one image, and its threshold lets about as many boxes by as in use."""
    torch.manual_seed(0)
    detector, image = Detector(), torch.from_numpy(image_feed(0)["image"])
    for layer in detector.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1
    with torch.no_grad():
        detector.train()(image)
        threshold = float(detector.eval()(image)[1].amax(1).topk(_CANDIDATES)[0].min())
        head = _Head(detector, threshold if suppresses else None).eval()
        names = {"input_names": ["image"], "output_names": ["boxes", "scores", "labels"]}
        varying = {name: {1: "found"} for name in names["output_names"] if suppresses}
        torch.onnx.export(head, (image,), path, dynamo=False, dynamic_axes=varying, **names)
    return str(path)
