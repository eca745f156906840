"""The time and memory of an import, as BERT gets deeper. Each depth has a process of its own."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

import onnx

LAYERS = (12, 30, 60, 120, 240)


def measure(folder: Path) -> list[dict]:
    """It is BERT-base's graph at a small width, so that weights do not hide the graph's cost."""
    import torch
    import transformers

    from benchmarks.exports.models import FirstOutput

    rows, path = [], folder / "deep.onnx"
    for layers in LAYERS:
        sizes = {"hidden_size": 48, "intermediate_size": 96, "vocab_size": 100}
        model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=layers, **sizes))
        model = FirstOutput(model, ["input_ids"])
        torch.onnx.export(model.eval(), (torch.ones(1, 16, dtype=torch.int64),), path, dynamo=False)
        text = subprocess.check_output([sys.executable, "-m", __name__, path])
        rows.append(
            {"layers": layers, "nodes": len(onnx.load(path).graph.node), **json.loads(text)}
        )
    return rows


def _import(path: str) -> dict:
    from crosstune.check.inputs import sample_inputs
    from crosstune.frontend.importer import import_network
    from crosstune.frontend.source import open_model

    def peak_bytes() -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024

    import_network(open_model("zoo:bert-tiny"))  # So that loading modules is not counted.
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    before, start = peak_bytes(), time.perf_counter()
    source = open_model(path)
    sample_inputs(source, 0)
    import_network(source).plan_memory()
    return {"seconds": time.perf_counter() - start, "added_bytes": peak_bytes() - before}


if __name__ == "__main__":
    print(json.dumps(_import(sys.argv[1])))
