"""The models, shapes and thread counts that `make bench` measures."""

from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.networks import NETWORKS
from crosstune.frontend.zoo import ZOO

MINILM = "hf:Xenova/all-MiniLM-L6-v2"


@dataclass(frozen=True)
class Case:
    group: str
    model: str  # As `tune` takes it, or the name of one of NETWORKS.
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    threads: int = 2

    def spec(self, folder: Path) -> str:
        """What to pass to `tune`. One of NETWORKS is first written to `folder`."""
        if self.model not in NETWORKS:
            return self.model
        path = folder / f"{self.model}.onnx"
        if not path.exists():
            path.write_bytes(NETWORKS[self.model]().SerializeToString())
        return str(path)


def _variants(name: str, model: str, input_name: str, shape: tuple[int, ...]) -> dict[str, Case]:
    return {
        f"{name}-1-thread": Case("variants", model, {input_name: (1, *shape)}, threads=1),
        f"{name}-batch-8": Case("variants", model, {input_name: (8, *shape)}),
    }


CASES = {
    **{name: Case("main", f"zoo:{name}") for name in ZOO},
    "minilm": Case("main", MINILM, {"input_ids": (1, 128)}),
    **_variants("resnet18", "zoo:resnet18", "input", (3, 224, 224)),
    **_variants("mobilenetv2", "zoo:mobilenetv2", "input", (3, 224, 224)),
    **_variants("minilm", MINILM, "input_ids", (128,)),
    **{name: Case("others", name) for name in NETWORKS},
}
