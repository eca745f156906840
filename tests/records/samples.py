"""Small records that use every field."""

from crosstune.kernel.types import Kernel, Operand, Step
from crosstune.records.types import Candidate, Device, Features, Primitive, Record, Status

DEVICE = Device("Prozessor Ü", isa="avx2", vector_bits=256, registers=16, cores=2, threads=2)


def kernel(size: int = 8, constant: float = 0.5) -> Kernel:
    return Kernel(
        "conv",
        (Operand.dense((1, size, size, 4)), Operand((4,), (0,), "int64", constant=True)),
        Operand.dense((1, size, size, 4)),
        attrs=(("strides", (1, 2)), ("none", ()), ("mode", "inf"), ("alpha", 1.0), ("groups", 1)),
        epilogue=(Step("anchor"), Step("const", value=constant), Step("max", (0, 1))),
        prologue=(Step("input", value=1, dtype="int64"),),
        flops=32 * size**2,
    )


def record(tile: int, size: int = 8, device: Device = DEVICE, time_s: float = 1e-3 / 3) -> Record:
    primitives = (Primitive("split", (size, tile), ("x",)), Primitive("compute_root"))
    candidate = Candidate("direct", 2, (("tile", tile), ("pack", 1)))
    return Record(
        Features(kernel(size), device, candidate, primitives, {"fill": tile / 7, "bytes": 4096}),
        Status.OK,
        (time_s, 2 * time_s),
        reference_s=1e-4,
        versions={"tvm": "0.27", "crosstune": "0.1"},
    )
