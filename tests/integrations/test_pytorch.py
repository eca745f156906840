import numpy as np
import pytest
import torch
from torch import nn

import crosstune
from crosstune.integrations import pytorch


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Linear(8, 5)
        self.norm.running_mean.normal_()

    def forward(self, image, shift):
        features = self.norm(self.conv(image)).relu().mean((2, 3))
        return self.head(features) + shift, features


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1))

    def forward(self, x):
        return x + self.total.add_(1)


def examples(batch=2):
    return torch.randn(batch, 3, 9, 9), torch.randn(5)


def agree(actual, expected):
    pairs = zip(actual, expected, strict=True)
    return all(np.allclose(ours, theirs.detach(), atol=1e-4) for ours, theirs in pairs)


@pytest.mark.parametrize("form", ["module", "keywords", "file"])
def test_a_tuned_model_gives_pytorchs_outputs_on_other_inputs(form, tmp_path):
    net, (image, shift), out = Net().eval(), examples(), tmp_path / "net.ct"
    if form == "file":
        torch.export.save(torch.export.export(net, (image, shift)), tmp_path / "net.pt2")
        crosstune.tune(tmp_path / "net.pt2", out, trials=0)
    else:
        given = (image, shift) if form == "module" else {"shift": shift, "image": image}
        crosstune.tune(net, out, example_inputs=given, trials=0)
    image, shift = examples()
    feed = {"image": image.numpy(), "shift": shift.numpy()}
    assert agree(crosstune.load(out).run(None, feed), net(image, shift))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (Net(), {"example_inputs": examples()}, "training mode"),
        (Net().eval(), {}, "needs example_inputs"),
        (Net().eval(), {"example_inputs": torch.zeros(1)}, "cannot trace it"),
        (Net().eval(), {"example_inputs": examples(), "shapes": {"x": (1,)}}, "Leave --shape"),
        (Counter().eval(), {"example_inputs": torch.zeros(1)}, "changes total in place"),
        (nn.ReLU().eval(), {"example_inputs": torch.zeros(1).half()}, "ReLU: .* not in float32"),
        ("none.pt2", {}, "not a file that torch.export.save wrote"),
        ("zoo:resnet18", {"example_inputs": examples()}, "are for PyTorch"),
    ],
)
def test_what_cannot_be_tuned_is_refused(model, options, message, tmp_path):
    with pytest.raises(crosstune.CrosstuneError, match=message):
        crosstune.tune(model, tmp_path / "net.ct", trials=0, **options)


def test_torch_compile_follows_new_shapes_and_weights_and_refuses_gradients(monkeypatch):
    tunings = []
    monkeypatch.setattr(pytorch, "tune", lambda *a, **k: tunings.append(crosstune.tune(*a, **k)))
    net = Net().eval()
    fast = torch.compile(net, backend="crosstune", options={"trials": 0})
    with torch.no_grad():
        for batch, changed, count in ((2, None, 1), (2, None, 1), (3, None, 2), (3, "mean", 3)):
            if changed:
                net.norm.running_mean += 1
            inputs = examples(batch)
            assert agree(fast(*inputs), net(*inputs)) and len(tunings) == count
    with pytest.raises(crosstune.UsageError, match="no gradients"):
        fast(*examples())
