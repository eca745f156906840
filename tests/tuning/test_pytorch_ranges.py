"""A PyTorch model with ranges is right at every size that its file takes."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import crosstune
from crosstune.check.reference import Reference
from crosstune.tuning.settings import Settings
from crosstune.tuning.variants import opened

pytestmark = pytest.mark.usefixtures("without_workers")


class Forward(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layer = function, nn.Linear(8, 8)
        self.eval().requires_grad_(False)

    def forward(self, x):
        return self.function(self, x)


def windowed(module, x):
    scores = module.layer(x) @ x.transpose(1, 2)
    if x.shape[1] > 16:
        places = torch.arange(x.shape[1])
        scores = scores.masked_fill((places[:, None] - places).abs() > 15, -1e9)
    return module.layer(scores.softmax(-1) @ x)


def require_same(run, module, shapes, mean=0):
    for shape in shapes:
        x = torch.randn(shape) + mean
        np.testing.assert_allclose(run({"x": x.numpy()})[0], module(x), atol=1e-4, strict=True)


def exported(model, example, ranges, module=None, shapes=(), mean=0, **options):
    """Returns the export's source, once it has given the module's outputs at those shapes."""
    settings = Settings(example_inputs=torch.randn(example), shapes={"x": ranges}, **options)
    with opened(model, settings, ranged=True) as [(source, _)]:
        reference = Reference(source, 1)
        require_same(lambda feed: reference(feed).outputs, module or model, shapes, mean)
        return source


def test_one_file_has_each_side_of_a_branch_on_the_length(tmp_path):
    module, options = Forward(windowed), {"shapes": {"x": (1, range(2, 65), 8)}, "trials": 0}
    example = torch.randn(1, 10, 8)
    result = crosstune.tune(module, tmp_path / "model.ct", example_inputs=example, **options)
    model = crosstune.load(result.path)
    shapes = [(1, length, 8) for length in (2, 5, 16, 17, 40, 64)]
    require_same(lambda feed: model.run(None, feed), module, shapes)
    assert result.ranges == {"x": "1x2..64x8"}


def by_area_and_parity(module, x):
    y = module.layer(x)
    if x.shape[0] * x.shape[1] > 20:
        return module.layer(y[:, ::2]) + y.mean()
    return y.tanh() if x.shape[1] % 2 else y


@pytest.mark.parametrize(
    "function",
    [
        by_area_and_parity,
        lambda module, x: x.sum(1).squeeze().softmax(0),
    ],
)
def test_every_size_gets_the_code_that_pytorch_runs_there(function):
    shapes = [(batch, length, 8) for batch in range(1, 5) for length in range(2, 13)]
    ranges = range(1, 5), range(2, 13), 8
    assert exported(Forward(function), (1, 3, 8), ranges, shapes=shapes).ranges.taken == [ranges]


def test_a_guard_that_only_the_translation_to_onnx_makes_is_honoured():
    module = Forward(lambda module, x: nn.functional.adaptive_max_pool2d(x, 2))
    exported(module, (1, 8, 8), (1, range(4, 9, 4), 8), shapes=[(1, 4, 8), (1, 8, 8)])


def test_an_adaptive_average_is_native_at_every_size():
    module, ranges = Forward(lambda _, x: nn.AdaptiveAvgPool2d((4, 3))(x)), (2, *[range(1, 21)] * 2)
    source = exported(module, (2, 8, 12), ranges, shapes=[(2, n, 21 - n) for n in range(1, 21)])
    assert source.ranges.taken == [ranges] and not source.refusal


def test_pytorchs_own_tests_for_a_size_of_one_make_no_branch():
    module = Forward(lambda module, x: module.block(x))
    module.block = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    ranges, shapes = (range(1, 5), range(1, 9), 8), [(1, 1, 8), (4, 1, 8), (1, 8, 8)]
    source = exported(module.requires_grad_(False), (1, 5, 8), ranges, shapes=shapes)
    assert source.ranges.taken == [ranges] and not source.refusal


def test_a_shortcut_that_does_the_same_arithmetic_makes_no_branch():
    def attend(module, x):
        is_causal = bool(x.shape[1] > 1)
        heads = module.layer(x)[:, None]
        return nn.functional.scaled_dot_product_attention(*[heads] * 3, is_causal=is_causal)

    ranges = 2, range(1, 9), 8
    source = exported(Forward(attend), (2, 5, 8), ranges, shapes=[(2, 1, 8), (2, 8, 8)])
    assert source.ranges.taken == [ranges] and not source.refusal


def test_a_branch_that_noise_would_not_show_is_kept():
    module = Forward(lambda _, x: x.clamp(max=50) + 1 if x.shape[0] == 1 else x + 1)
    exported(module, (2, 8), (range(1, 5), 8), shapes=[(1, 8), (4, 8)], mean=99)


def test_two_axes_that_have_to_be_equal_are_one_size():
    module, ranges = Forward(lambda _, x: x @ x), (range(2, 9), range(1, 21))
    with pytest.warns(UserWarning, match="have to be equal"):
        source = exported(module, (3, 3), ranges, shapes=[(2, 2), (8, 8)])
    assert source.ranges.values == (range(2, 9),)


def unrolled(module, x):
    return sum(x[:, n] * n for n in range(x.shape[1]))


@pytest.mark.parametrize(
    ("function", "options", "left", "reason"),
    [
        (windowed, {"native": True}, "1x2..16x8", "native code does not branch"),
        (unrolled, {}, "1x10x8", "too many"),
        (lambda _, x: x.view(1, x.shape[1] // 5, 40), {}, "1x5..60:5x8", "At x=1x(9|11)x8, torch"),
    ],
)
def test_ranges_are_narrowed_where_regions_cannot_do(function, options, left, reason):
    with pytest.warns(UserWarning, match=f"x=1x2..64x8 .* tuned for x={left}\\..*{reason}"):
        exported(Forward(function), (1, 10, 8), (1, range(2, 65), 8), **options)


@pytest.mark.parametrize(
    ("function", "length", "left"),
    [
        (windowed, Dim("length", min=4, max=16), range(4, 17)),
        (lambda _, x: x * 2 if x.shape[1] % 3 else x, Dim.AUTO, range(4, 65, 3)),
        (lambda _, x: x * 2 if x.shape[1] % 2 else x, 2 * Dim("half", max=20), range(2, 41, 2)),
    ],
)
def test_a_saved_program_is_taken_only_for_its_sizes(function, length, left, tmp_path):
    module, path = Forward(function), tmp_path / "model.pt2"
    program = torch.export.export(module, (torch.randn(1, 10, 8),), dynamic_shapes=({1: length},))
    torch.export.save(program, path)
    with pytest.warns(UserWarning, match="Not every size"):
        source = exported(path, (1, 10, 8), (1, range(2, 65), 8), module, [(1, n, 8) for n in left])
    assert source.ranges.taken == [(1, left, 8)]


def test_a_module_that_a_run_changes_is_left_as_it_was():
    def switching(module, x):
        if x.shape[1] < 4:
            module.is_dense = True
        return x + 1 if module.is_dense else x * 2

    module = Forward(switching)
    module.is_dense = False
    exported(module, (1, 10, 8), (1, range(2, 65), 8), shapes=[(1, 64, 8), (1, 4, 8)])
    assert not module.is_dense


@pytest.mark.parametrize("is_wrong", [lambda n: n == 2, lambda n: n == 64, lambda n: n % 2])
def test_an_export_that_differs_only_at_other_sizes_is_refused(is_wrong):
    def function(module, x):
        return x * (1 if torch.compiler.is_exporting() or not is_wrong(x.shape[1]) else 2)

    with pytest.raises(crosstune.MismatchError, match=r"on inputs of 1x.*not faithful"):
        exported(Forward(function), (1, 10, 8), (1, range(2, 65), 8))


def test_a_search_can_train_in_the_callers_inference_mode_and_autocast():
    settings = Settings(example_inputs=torch.ones(2))
    with torch.inference_mode(), torch.autocast("cpu"), opened(nn.ReLU().eval(), settings, True):
        score = nn.Linear(2, 1)(torch.ones(2))
    assert score.requires_grad and score.dtype == torch.float32


def test_an_example_outside_the_ranges_is_refused():
    with pytest.raises(crosstune.UsageError, match=r"x=1x10x8, which is not within x=1x2\.\.8x8"):
        exported(Forward(windowed), (1, 10, 8), (1, range(2, 9), 8))
