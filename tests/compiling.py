"""Builds small models in this process, with no search and no workers."""

import random

import numpy as np
import onnx
import onnx.parser

import crosstune
from benchmarks.outputs import first_mismatch
from crosstune.check import reference
from crosstune.check.inputs import sample_inputs
from crosstune.compiler.assemble import Variant, write_artifact
from crosstune.compiler.backends import BACKENDS
from crosstune.frontend.importer import import_layered, import_uniform
from crosstune.frontend.source import open_model
from crosstune.graph.choices import GraphChoices, lower, uniform
from crosstune.measure.host import host_device
from crosstune.space.candidates import Space


def parse(text, opset=17, **weights):
    """A model from ONNX's text form. A weight is an array, or the shape of a random one."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> model {text}')
    rng = np.random.default_rng(0)
    for name, value in weights.items():
        if isinstance(value, tuple):
            value = rng.uniform(-0.5, 0.5, value).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def narrowed(source, device, precision, band_bytes=0):
    """Its calls with every layer in that precision. In int8 it has no samples."""
    model = import_layered(source, device)
    return lower(model, GraphChoices(band_bytes, uniform(model, precision)))


class Built:
    """A model compiled with a random candidate for each kernel."""

    def __init__(self, model, folder, seed=0, target=None, precision=None, band_bytes=0):
        onnx.save(model, folder / "model.onnx")
        self.source, self.path = open_model(folder / "model.onnx"), folder / "model.ct"
        device, rng = host_device(target, None if target == "cuda" else 2), random.Random(seed)
        self.network = import_uniform(self.source, device, precision)
        if band_bytes:
            self.network = narrowed(self.source, device, precision or "float32", band_bytes)
        self.inputs = sample_inputs(self.source, seed)
        winners = {kernel: Space(kernel, device).sample(rng) for kernel in self.network.kernels}
        objects = [
            BACKENDS[device.kind].compiler(device).build(*winner) for winner in winners.items()
        ]
        with self.path.open("wb") as file:
            variant = Variant(self.source, self.network, self.inputs)
            write_artifact(file, [variant], device, winners, objects)
        self.model = crosstune.load(self.path)

    @property
    def ops(self):
        return [call.kernel.op for call in self.network.calls]

    def mismatch(self, inputs=None):
        inputs = inputs or self.inputs
        expected = reference.Reference(self.source, 1)(inputs)
        return first_mismatch(self.source.output_names, self.model.run(None, inputs), *expected)
