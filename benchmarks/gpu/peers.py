"""The same work in PyTorch, on cuBLAS and cuDNN, in float32 with TF32 off."""

import importlib.util
from collections.abc import Callable

import torch

torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
torch.backends.cudnn.benchmark = True

_VISION = {
    "resnet18": "resnet18",
    "resnet50": "resnet50",
    "resnext50": "resnext50_32x4d",
    "mobilenetv2": "mobilenet_v2",
}
_BERT = {"bert-tiny": (2, 128, 2), "bert-base": (12, 768, 12)}


class _Bert(torch.nn.Module):
    """From PyTorch's own layers, which are fused for inference."""

    def __init__(self, layers: int, width: int, heads: int) -> None:
        super().__init__()
        nn = torch.nn
        self.tables = nn.ModuleList(nn.Embedding(rows, width) for rows in (30522, 2, 512))
        self.norm, self.pooler = nn.LayerNorm(width), nn.Linear(width, width)
        layer = (width, heads, 4 * width, 0.0, "gelu")
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(*layer, batch_first=True) for _ in range(layers)
        )

    def forward(self, ids, mask, types):
        words, kinds, places = self.tables
        x, padding = self.norm(words(ids) + kinds(types) + places.weight[: ids.shape[1]]), mask == 0
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=padding)
        return x, self.pooler(x[:, 0]).tanh()


def captured(work: Callable[[], object]) -> tuple[torch.cuda.CUDAGraph, object]:
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            work()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = work()
    return graph, result


def network_calls(name: str, inputs: dict) -> dict[str, Callable[[], object]]:
    """From arrays to arrays, as our `run` is: eagerly, and replayed as a CUDA graph."""
    if name in _BERT:
        module = _Bert(*_BERT[name])
    elif importlib.util.find_spec("torchvision"):
        module = importlib.import_module("torchvision.models").get_model(_VISION[name])
    else:
        return {}
    module = module.cuda().eval().requires_grad_(False)
    hosts = [torch.from_numpy(array) for array in inputs.values()]
    staged = [tensor.cuda() for tensor in hosts]

    @torch.no_grad()
    def forward(tensors):
        return result if isinstance(result := module(*tensors), tuple) else (result,)

    graph, results = captured(lambda: forward(staged))

    def eager():
        return [x.cpu().numpy() for x in forward([tensor.cuda() for tensor in hosts])]

    def replayed():
        for to, tensor in zip(staged, hosts, strict=True):
            to.copy_(tensor)
        graph.replay()
        return [x.cpu().numpy() for x in results]

    return {"eager": eager, "graph": replayed}


def products(rows: int, depth: int, columns: int, calls: int):
    """One graph of products with a weight each, and the tensors, for us to use as well."""
    a = torch.randn(rows, depth, device="cuda")
    weights = torch.randn(calls, depth, columns, device="cuda")
    result = torch.empty(rows, columns, device="cuda")
    graph, _ = captured(lambda: [torch.mm(a, weight, out=result) for weight in weights])

    def run():
        graph.replay()
        torch.cuda.synchronize()

    return run, a, weights, result
