import os
import shutil

import pytest

from crosstune.frontend.export_cache import cached_export


def exported(folder, *options):
    def export(to):
        files = sorted(folder.iterdir())
        (to / "model.onnx").write_text(" ".join([*(x.read_text() for x in files), *options]))

    return cached_export(folder, options, export, "model")


@pytest.fixture
def checkpoint(tmp_path):
    (folder := tmp_path / "checkpoint").mkdir()
    for name in ("config.json", "model.safetensors"):
        (folder / name).write_text("old")
        os.utime(folder / name, (0, 0))
    return folder


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_new_content_of_the_same_size_and_time_is_exported_anew(checkpoint, name):
    assert exported(checkpoint).read_text() == "old old"
    (checkpoint / name).write_text("new")
    os.utime(checkpoint / name, (0, 0))
    assert "new" in exported(checkpoint).read_text()


def test_a_copy_shares_the_export_and_other_options_do_not(checkpoint, tmp_path):
    first = exported(checkpoint, "short")
    assert exported(shutil.copytree(checkpoint, tmp_path / "copy"), "short") == first
    assert exported(checkpoint, "long").read_text() == "old old long"
