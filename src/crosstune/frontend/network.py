"""From a model's file to its calls of kernels."""

from crosstune.errors import ModelError
from crosstune.frontend.source import Source
from crosstune.graph.network import Network


def import_network(source: Source, gpu: bool = False) -> Network:
    from crosstune.frontend.importer import import_model
    from crosstune.graph.from_relax import read_module
    from crosstune.graph.lowering import lower

    module = import_model(source)
    try:
        return lower(read_module(module), gpu)
    except ModelError as error:
        raise ModelError(f"{source.name}: {error}") from None
