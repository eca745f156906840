"""What PyTorch's two exporters make of layers that TVM's importer cannot take, at every opset."""

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.compiling import Built


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.grow, self.groups = nn.ConvTranspose2d(4, 6, 3, 2, 1, 1), nn.GroupNorm(2, 6)
        self.lstm, self.gru = nn.LSTM(6, 5, bidirectional=True), nn.GRU(10, 8)
        self.norm, self.dense = nn.LayerNorm(8), nn.Linear(8, 8)

    def forward(self, image):
        x = functional.hardswish(
            self.groups(self.grow(functional.pad(image, (1, 0, 0, 1), "reflect")))
        )
        x = functional.interpolate(x, scale_factor=0.7, mode="bilinear")
        x = functional.interpolate(x, scale_factor=1.3).clamp(-1, 2)
        steps = functional.avg_pool2d(x, 4).flatten(2).permute(2, 0, 1)
        y = self.gru(self.lstm(steps)[0])[0][:, 0]
        scores = (self.dense(functional.gelu(self.norm(y))) @ y.T).softmax(-1)
        return x, scores.cumsum(1), y.argmax(1), y.topk(2)[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("dynamo", "opset"),
    [*((False, n) for n in (11, 12, 13, 14, 17, 18, 20)), (True, 18), (True, 23)],
)
def test_it_matches(dynamo, opset, tmp_path):
    torch.manual_seed(0)
    path, options = tmp_path / "exported.onnx", {"dynamo": dynamo, "opset_version": opset}
    torch.onnx.export(Mixture().eval(), (torch.randn(1, 4, 5, 6),), path, verbose=False, **options)
    assert Built(onnx.load(path), tmp_path).mismatch() is None
