"""What only a real GPU can show of `run`, `torch.compile` and the other precisions."""

import importlib
import importlib.util
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import crosstune
from crosstune.check.accuracy import errors
from crosstune.check.inputs import sample_inputs
from crosstune.commands.doctor import examine_gpu
from crosstune.frontend.source import open_model

_SPIN_CYCLES = 40_000_000  # About 20 ms, in which an unordered run would overtake its inputs.


def _row(error: float, bound: float) -> dict:
    return {"error": error} | ({} if error <= bound else {"fault": f"its error is over {bound}"})


def _streams(model, feeds: list[dict]) -> dict:
    """Inputs that are written late, on two streams in turn, and outputs that are read at once."""
    import torch

    expected, results = [model.run(None, feed) for feed in feeds], []
    streams = torch.cuda.Stream(), torch.cuda.Stream()
    ready = [{name: torch.from_numpy(x).cuda() for name, x in feed.items()} for feed in feeds]
    torch.cuda.synchronize()
    for number, feed in enumerate(ready):
        with torch.cuda.stream(streams[number % 2]):
            late = {name: torch.zeros_like(x) for name, x in feed.items()}
            torch.cuda._sleep(_SPIN_CYCLES)
            outputs = model.run(None, {name: late[name].copy_(x) for name, x in feed.items()})
            results.append([x.clone() for x in outputs])
    torch.cuda.synchronize()
    return _row(max(errors([[x.cpu().numpy() for x in run] for run in results], expected)), 0)


def _library(name: str, model, feed: dict) -> dict:
    library = importlib.import_module(name)
    tensors = {key: library.asarray(x) for key, x in feed.items()}
    outputs = model.run(None, tensors)
    if not all(isinstance(x, type(next(iter(tensors.values())))) for x in outputs):
        return {"fault": f"it gave a {type(outputs[0])}"}
    arrays = [np.array(x.tolist(), np.float32) for x in outputs]
    return _row(max(errors([arrays], [model.run(None, feed)])), 0)


def _bad_index(model, feed: dict) -> dict:
    from benchmarks.gpu.peers import on_device

    try:
        model.run(None, on_device(feed | {"input_ids": feed["input_ids"] + (1 << 20)}))
    except crosstune.UsageError:
        return _streams(model, [feed])
    return {"fault": "it was not refused"}


def _compiled(dtype: str) -> dict:
    """Also after a weight has changed."""
    import torch
    from torch import nn

    from crosstune.integrations.pytorch import backend

    torch.compiler.reset()
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Flatten(2), nn.Linear(196, 24), nn.Softmax(-1)
    module = nn.Sequential(*layers).eval().to("cuda", getattr(torch, dtype))
    x = torch.randn(2, 3, 16, 16, device="cuda", dtype=getattr(torch, dtype))
    forward, sides = torch.compile(module, backend=backend, options={"trials": 0}), ([], [])
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=False), warnings.catch_warnings():
        warnings.filterwarnings("error", "This graph runs in PyTorch")  # It would match itself.
        for _ in range(2):
            for side, y in zip(sides, (forward(x), module(x)), strict=True):
                if not y.is_cuda:
                    return {"fault": "its output left the GPU"}
                side.append([y.cpu().numpy()])
            module[3].weight.data.mul_(3)
    return _row(max(errors(*sides)), 1e-5 if dtype == "float32" else 5e-3)


def rows(folder: Path, seconds: float) -> Iterator[tuple[str, dict]]:
    warnings.simplefilter("ignore")
    status, detail = examine_gpu()
    yield "doctor", {"detail": detail} | ({} if status == "ok" else {"fault": status})
    for name, precisions in (
        ("bert-tiny", ("bfloat16", "float32")),
        ("mobilenetv2", ("tf32", "float16")),
    ):
        with tempfile.TemporaryDirectory() as scratch:
            for precision in precisions:
                options = {"target": "cuda", "trials": 0, "precision": precision}
                result = crosstune.tune(f"zoo:{name}", Path(scratch, "model.ct"), **options)
                narrow = sum(layer.precision == precision for layer in result.layers)
                about = {"checked": result.checked, "layers": f"{narrow} of {len(result.layers)}"}
                yield f"{name} in {precision}", about | {"latency_s": result.latency_s}
            model = crosstune.load(result.path)
        feeds = [sample_inputs(open_model(f"zoo:{name}"), seed) for seed in range(4)]
        yield f"{name} on two streams", _streams(model, feeds)
        if "input_ids" in feeds[0]:
            yield "a bad index", _bad_index(model, feeds[0])
    for library in ("cupy", "jax.numpy"):
        if importlib.util.find_spec(library.partition(".")[0]):
            yield library, _library(library, model, feeds[0])
    for dtype in ("float32", "float16"):
        yield f"torch.compile in {dtype}", _compiled(dtype)
