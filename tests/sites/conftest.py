import os
import tempfile
from pathlib import Path

import onnx
import pytest

from tests.compiling import parse
from tests.sites.servers import Cluster, Sshd, ray_environment


@pytest.fixture(scope="module")
def sshd(tmp_path_factory):
    server = Sshd(tmp_path_factory.mktemp("sshd"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(server.folder), prepend=os.pathsep)
        yield server
    server.kill()


@pytest.fixture(scope="module")
def cluster():
    # Not among pytest's folders, whose names are too long for sockets.
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        for name, value in ray_environment().items():
            patch.setenv(name, value)
        started = Cluster(Path(folder))
        try:
            started.add_node()
            started.add_node()
            yield started
        finally:
            started.kill()


@pytest.fixture
def layer(tmp_path):
    text = "(float[24,64] x) => (float[24,48] y) { p = MatMul(x, w)  y = Relu(p) }"
    onnx.save(parse(text, w=(64, 48)), tmp_path / "layer.onnx")
    return tmp_path / "layer.onnx"
