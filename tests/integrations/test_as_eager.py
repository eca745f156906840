"""`torch.compile` gives what eager mode gives: values, strides, shared memory, changed inputs."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import crosstune
from crosstune.integrations import tuned_graph

pytestmark = [
    pytest.mark.usefixtures("without_workers"),
    pytest.mark.filterwarnings("error:This graph runs in PyTorch"),
]


@pytest.fixture(autouse=True)
def tunings(monkeypatch):
    torch.compiler.reset()
    made = []
    monkeypatch.setattr(tuned_graph, "tune", lambda *a, **k: made.append(crosstune.tune(*a, **k)))
    with torch.no_grad():
        yield made


def compiled(function, **options):
    return torch.compile(function, backend="crosstune", options={"trials": 0}, **options)


def outcome(function, make_inputs):
    """Returns the inputs after the call and the outputs, and how all of those lie in memory."""
    torch.manual_seed(0)
    inputs = make_inputs()
    values = [*inputs, *function(*inputs), torch.rand(1)]
    tensors = [x for x in values if torch.is_tensor(x)]
    storages, ids = [id(x.untyped_storage()) for x in tensors], list(map(id, tensors))
    return values, [
        (x.stride(), x.storage_offset(), storages.index(storage), ids.index(id(x)))
        for x, storage in zip(tensors, storages, strict=True)
    ]


def require_as_eager(fast, function, make_inputs):
    (ours, our_memory), (theirs, their_memory) = (outcome(x, make_inputs) for x in (fast, function))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    assert our_memory == their_memory


def views_and_writes(x, buffer):
    y = functional.relu(x, inplace=True) * 2
    row = y[1]
    y += 1
    buffer.t().mul_(y.t())
    halves = y.chunk(2, 1)
    return x, buffer[1:], y, y.contiguous(), row, y.t(), halves[1], y.view(y.size(0) * 6), y.t() + 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_views_aliases_and_changed_inputs_are_compiled(mode, tunings):
    fast = compiled(views_and_writes, dynamic=mode is torch.no_grad)
    for rows in (3, 5) if mode is torch.no_grad else (3,):
        with mode():
            require_as_eager(
                fast, views_and_writes, lambda n=rows: (torch.randn(n, 6), torch.randn(6, n).t())
            )
    assert len(tunings) == 1


def test_outputs_have_the_strides_of_eager_mode(tunings):
    conv = nn.Conv2d(3, 8, 3)

    def stem(image, rows):
        features = conv(image).relu()
        return features, features.mean((2, 3), keepdim=True), rows.reshape(-1), rows * 2

    def inputs():
        image = torch.randn(2, 3, 8, 7).contiguous(memory_format=torch.channels_last)
        return image, torch.randn(6, 5).t()[:, ::2][:3]

    require_as_eager(compiled(stem), stem, inputs)
    assert len(tunings) == 1


def test_a_buffer_that_the_graph_changes_needs_no_new_build(tunings):
    module = nn.Module()
    module.register_buffer("total", torch.zeros(3))
    fast = compiled(lambda x: module.total.add_(x) * 2)
    assert [fast(torch.ones(3))[0].item() for _ in range(3)] == [2, 4, 6]
    assert module.total.tolist() == [3] * 3 and len(tunings) == 1


def test_a_changed_input_that_overlaps_another_is_seen_through_it():
    def function(a, b):
        a.mul_(2)
        return [b + 1]

    fast = compiled(function)
    require_as_eager(fast, function, lambda: (torch.randn(4), torch.randn(4)))
    require_as_eager(fast, function, lambda: ((x := torch.randn(6))[:4], x[2:]))


def writes_through_data(x):
    x.data.add_(1)
    return [x * 2]


def reads_before_a_write(x):
    y = x.sum()
    number = y.item()
    return y.add_(1), number


@pytest.mark.parametrize(
    "function",
    [
        lambda x: [x + torch.rand(4, 4)],
        lambda x: [x.double().cumsum(0).exp()],
        lambda x: [torch.linalg.inv(x)],
        lambda x: [x.as_strided((2, 2), (1, 2), 1) + 1],
        lambda x: [(x + 1).unsqueeze_(0)],
        writes_through_data,
        reads_before_a_write,
    ],
)
def test_what_cannot_be_compiled_runs_in_pytorch(function):
    fast = compiled(function, fullgraph=True)
    with pytest.warns(UserWarning, match="This graph runs in PyTorch"):
        require_as_eager(fast, function, lambda: [torch.randn(5, 4)[1:]])
    require_as_eager(fast, function, lambda: [torch.randn(6, 4)[2:]])


def test_a_failed_check_sends_the_graph_to_pytorch_once(monkeypatch):
    def fail(*arguments, **options):
        failures.append(options)
        raise crosstune.MismatchError("Its outputs differ.")

    failures, fast, x = [], compiled(lambda x: x + 1), torch.ones(3)
    monkeypatch.setattr(tuned_graph, "tune", fail)
    with pytest.warns(UserWarning, match="runs in PyTorch. Its outputs differ"):
        assert fast(x).equal(x + 1)
    assert fast(x).equal(x + 1) and len(failures) == 1


def test_a_single_query_in_int8_keeps_the_bound(tunings):
    module = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 16))
    query = torch.randn(1, 64).index_fill(1, torch.tensor([0]), 300)
    options = {"trials": 0, "precision": "int8", "max_error": 0.005}
    found, expected = (
        torch.compile(module, backend="crosstune", options=options)(query),
        module(query),
    )
    assert (found - expected).norm() <= 0.005 * expected.norm() and len(tunings) == 1


def test_a_bad_index_raises_pytorchs_error_and_spoils_nothing(tunings):
    table = nn.Embedding(5, 4)
    fast = compiled(table)
    for _ in range(2):
        with pytest.raises(IndexError):
            fast(torch.tensor([1, 5]))
        torch.testing.assert_close(fast(torch.tensor([1, 4])), table.weight[[1, 4]])
    assert len(tunings) == 1


@pytest.mark.parametrize(
    "options", [{"budget": 1}, {"budget_s": -1}, {"trials": -1}, {"precision": "int3"}]
)
def test_a_mistaken_option_is_an_error(options):
    with pytest.raises(Exception, match="UsageError"):
        torch.compile(lambda x: x + 1, backend="crosstune", options=options)(torch.ones(2))


def test_adaptive_pooling_has_its_bins_at_every_size(tunings):
    pool = nn.AdaptiveAvgPool2d(4)
    fast = compiled(pool, dynamic=True)
    for sides in ((8, 12), (16, 20), (9, 14), (3, 2)):
        torch.testing.assert_close(fast(x := torch.randn(1, 5, *sides)), pool(x))
    assert len(tunings) == 1
