"""No command writes over a file that it reads."""

import shutil

import numpy as np
import onnx
import pytest
from huggingface_hub import constants
from typer.testing import CliRunner

import crosstune
from crosstune.cli.main import app
from crosstune.knowledge.base import SHIPPED
from crosstune.records.store import Store
from tests.compiling import parse

pytestmark = pytest.mark.usefixtures("without_workers")


@pytest.fixture(autouse=True)
def files(tmp_path, home, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    for name in ("repo/onnx", "feeds", "hub/blobs"):
        (tmp_path / name).mkdir(parents=True)
    model = parse("(float[1,64] x) => (float[1,64] y) { y = MatMul(x, w) }", w=(64, 64))
    onnx.save(model, "repo/onnx/m.onnx", save_as_external_data=True, location="m.data")
    np.savez("feeds/0.npz", x=np.ones((1, 64), "f"))
    for name in ("repo/tokenizer.json", "hub/blobs/weights", "cost_model"):
        (tmp_path / name).write_text("{}")
    (tmp_path / "repo/model.safetensors").symlink_to(tmp_path / "hub/blobs/weights")
    (tmp_path / "link").symlink_to("repo/onnx/m.data")
    Store().close()
    shutil.copy(SHIPPED["cpu"], home / "knowledge.safetensors")


@pytest.mark.parametrize(
    ("words", "out"),
    [
        ("tune repo/onnx/m.onnx -o", "repo/onnx/m.data"),
        ("tune repo/onnx/m.onnx -o", "link"),
        ("tune repo/onnx/m.onnx -o", "repo/tokenizer.json"),
        ("tune repo -o", "repo/onnx/m.data"),
        ("tune repo -o", "repo/model.safetensors"),
        ("tune hf:owner/name -o", "hub/blobs/weights"),
        ("tune repo/onnx/m.onnx --precision int8 --calibrate feeds -o", "feeds/0.npz"),
        ("tune repo/onnx/m.onnx --inputs feeds/0.npz -o", "feeds/0.npz"),
        ("tune repo/onnx/m.onnx --cost-model cost_model -o", "cost_model"),
        ("tune repo/onnx/m.onnx -o", "home/records.sqlite"),
        ("tune repo/onnx/m.onnx -o", "home/knowledge.safetensors"),
        ("bundle repo/onnx/m.onnx -o", "repo/onnx/m.data"),
        ("bundle repo/onnx/m.onnx -o", "home/knowledge.safetensors"),
        ("adapt --from cost_model --device any -o", "home/records.sqlite"),
        ("train --device any -o", "home/records.sqlite"),
        ("data export", "home/records.sqlite-journal"),
        ("data prune -o", "home/records.sqlite"),
        ("run m.ct --inputs feeds/0.npz -o", "home/records.sqlite"),
        ("report m.ct -o", "home/records.sqlite"),
    ],
)
def test_an_output_that_is_an_input_is_refused(words, out, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    before = contents()
    with pytest.raises(crosstune.UsageError, match=f"{out}: it is .* itself"):
        CliRunner().invoke(app, [*words.split(), out], catch_exceptions=False)
    assert contents() == before


def test_a_tuned_model_may_lie_among_the_inputs_and_be_replaced(tmp_path):
    (tmp_path / "feeds/m.ct").touch()
    options = {"precision": "int8", "calibrate": "feeds"}
    for _ in range(2):
        assert crosstune.tune("repo/onnx/m.onnx", "feeds/m.ct", trials=0, **options).checked
