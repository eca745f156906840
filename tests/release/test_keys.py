"""Records are found by the keys of their kernel and device, so a key that moves loses them."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import pytest

from crosstune.frontend.importer import import_network
from crosstune.frontend.source import open_model
from crosstune.kernel.types import Kernel, Operand, Step
from crosstune.measure.host import absent_device
from crosstune.records.types import Device

NETWORKS = json.loads(Path(__file__).with_name("keys.json").read_text())
DEVICE = ("a CPU", "cpu", "x86-64-v3", 256, 16, 4, 2, 32768, 524288, 33554432)


def kernel(kind=Kernel, operand=Operand, **later):
    x, w = operand((5, 8), (8, 1)), Operand((8, 3), (3, 1), constant=True)
    steps = Step("anchor"), Step("const", value=-math.inf), Step("maximum", (0, 1))
    attrs = ("axes", (0, 1)), ("name", "a")
    return kind(
        "matmul", (x, w), Operand.dense((5, 3), "int8"), attrs, steps, steps[:1], 240, **later
    )


@dataclass(frozen=True)
class LaterKernel(Kernel):
    precision: str = "float32"


@dataclass(frozen=True)
class LaterOperand(Operand):
    zero_point: int = 0


@dataclass(frozen=True)
class LaterDevice(Device):
    flags: tuple[str, ...] = ()


def test_the_keys_are_those_of_the_release():
    assert (kernel().key, Device(*DEVICE).key) == (
        "2c4f1f69717d16863d72244a",
        "90c803959385d8d725a3436e",
    )


def test_a_later_field_counts_only_where_it_differs_from_its_default():
    assert kernel(LaterKernel, LaterOperand).key == kernel().key
    assert LaterDevice(*DEVICE).key == Device(*DEVICE).key
    assert kernel(LaterKernel, precision="int8").key != kernel().key
    assert kernel(operand=lambda *x: LaterOperand(*x, zero_point=3)).key != kernel().key
    assert LaterDevice(*DEVICE, flags=("vnni",)).key != Device(*DEVICE).key


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_has_the_kernels_that_it_had(name):
    model, _, gpu = name.partition("/")
    # From sm_80 on, the three kernels of an attention are one, which is the CPU's.
    device = absent_device("cuda:sm_75" if gpu else "x86-64-v4+bf16+vnni")
    network = import_network(open_model(f"zoo:{model}"), device)
    assert {kernel.key[:8] for kernel in network.kernels} == set(NETWORKS[name].split())


def test_a_gpu_with_tensor_cores_has_no_kernel_that_is_new():
    network = import_network(open_model("zoo:bert-tiny"), absent_device("cuda:sm_80"))
    assert {kernel.key[:8] for kernel in network.kernels} == set(NETWORKS["bert-tiny"].split())
