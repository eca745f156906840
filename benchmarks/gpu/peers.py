"""The same work in PyTorch, in float16 on cuBLAS and cuDNN, replayed as CUDA graphs."""

from collections.abc import Callable

import torch
from torch import nn
from torch.fx.experimental.optimization import fuse

from crosstune.check.accuracy import errors

torch.backends.cudnn.benchmark = True
# Freezing folds the weights into the compiled code, and autotuning times Triton against cuBLAS.
_COMPILING = {"freezing": True, "max_autotune_gemm": True}


class _Encoder(nn.Module):
    """With one product for the queries, keys and values, and PyTorch's fused attention."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.project, self.mix = (
            heads,
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
        )
        self.feed = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))

    def forward(self, x, penalty):
        q, k, v = self.project(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, penalty)
        x = self.norms[0](x + self.mix(attended.transpose(1, 2).flatten(2)))
        return self.norms[1](x + self.feed(x))


class Bert(nn.Module):
    def __init__(self, layers: int = 12, width: int = 768, heads: int = 12) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, width) for rows in (30522, 2, 512))
        self.norm, self.pooler = nn.LayerNorm(width), nn.Linear(width, width)
        self.layers = nn.ModuleList(_Encoder(width, heads) for _ in range(layers))

    def forward(self, ids, mask, types):
        words, kinds, places = self.tables
        x = self.norm(words(ids) + kinds(types) + places.weight[: ids.shape[1]])
        penalty = (1 - mask[:, None, None].to(x.dtype)) * -1e4
        for layer in self.layers:
            x = layer(x, penalty)
        return x, self.pooler(x[:, 0]).tanh()


def _resnet50() -> nn.Module:
    """With statistics that keep its activations near 1, and those folded into the weights."""
    import torchvision

    module = torchvision.models.resnet50(zero_init_residual=False).cuda()
    for norm in (x for x in module.modules() if isinstance(x, nn.BatchNorm2d)):
        norm.momentum = None
    for block in (x for x in module.modules() if hasattr(x, "bn3")):
        block.bn3.weight.data.fill_(0.25)
    with torch.backends.cudnn.flags(enabled=False):
        module(torch.randn(4, 3, 224, 224, device="cuda"))
    return fuse(module.eval()).to(memory_format=torch.channels_last)


def on_device(arrays: dict) -> dict:
    return {name: torch.from_numpy(array).cuda() for name, array in arrays.items()}


def to_the_end(call: Callable, *arguments) -> Callable[[], None]:
    def run():
        call(*arguments)
        torch.cuda.synchronize()

    return run


def captured(work: Callable[[], object]) -> tuple[torch.cuda.CUDAGraph, object]:
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            work()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = work()
    return graph, result


def _arrays(result) -> list:
    return [x.float().cpu().numpy() for x in (result if isinstance(result, tuple) else (result,))]


@torch.no_grad()
def network_calls(name: str, inputs: dict) -> tuple[dict, dict]:
    """Each copies its inputs in and replays. Its error is against its own weights in float32."""
    torch.manual_seed(0)
    module = (Bert().cuda() if name == "bert-base" else _resnet50()).eval().requires_grad_(False)
    tensors = list(inputs.values())
    with torch.backends.cudnn.flags(enabled=False):
        exact = _arrays(module(*tensors))
    module.half()
    staged = [
        x.half().to(memory_format=torch.channels_last) if x.dim() == 4 else x.clone()
        for x in tensors
    ]

    def replay(graph, *_kept):
        torch._foreach_copy_(staged, tensors)
        graph.replay()

    calls, found = {}, {}
    forms = {"eager": module, "compiled": torch.compile(module, options=_COMPILING)}
    for form, forward in forms.items():
        graph, result = captured(lambda forward=forward: forward(*staged))
        calls[form] = to_the_end(replay, graph, result, forward)
        calls[form]()
        found[form] = max(errors([_arrays(result)], [exact]))
    return calls, found


def products(rows: int, depth: int, columns: int, count: int):
    """For each layout of the weights, a graph with a product for each. And the tensors, for us."""
    x, result = (torch.randn(rows, n, device="cuda", dtype=torch.half) for n in (depth, columns))
    weights = (torch.randn(count, columns, depth, device="cuda") / depth**0.5).half()
    calls = {}
    for name, own in (("by column", weights.mT), ("by depth", weights.mT.contiguous())):
        graph, _ = captured(lambda own=own: [torch.mm(x, weight, out=result) for weight in own])
        calls[name] = to_the_end(lambda graph, _kept: graph.replay(), graph, own)
    return calls, x, weights, result
