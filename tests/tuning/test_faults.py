"""Whole runs that meet a fault. Each ends, or says why not, and keeps every stored record."""

import json
import os
import resource
import subprocess
import tempfile

import onnx
import psutil
import pytest

import crosstune
from crosstune.records.store import Store
from crosstune.runtime import cpu
from tests.cli.test_commands import COMMAND, wait_for_records
from tests.compiling import parse

TEXT = "(int64[40] ids) => (float[40,96] y) { rows = Gather(table, ids)  y = MatMul(rows, w) }"


@pytest.fixture
def model(tmp_path):
    onnx.save(parse(TEXT, table=(20000, 128), w=(128, 96)), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def started(model, out, trials, **options):
    words = [*COMMAND, "tune", model, "-o", out, "--trials", str(trials), "--json"]
    return psutil.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def stored():
    with Store() as store:
        return store.count()


def test_a_disk_too_full_for_the_result_costs_neither_the_records_nor_the_old_file(model, tmp_path):
    out = tmp_path / "out" / "model.ct"
    out.parent.mkdir()
    out.write_bytes(b"earlier")
    limit = (4 << 20,) * 2
    run = started(
        model, out, 2, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    )
    assert "model.ct: it cannot be written" in run.communicate()[1] and run.returncode == 2
    assert stored() == 2 and list(out.parent.iterdir()) == [out] and out.read_bytes() == b"earlier"


def test_having_nowhere_for_temporary_files_is_explained(model, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(crosstune.UsageError, match="TMPDIR"):
        crosstune.tune(model, tmp_path / "out.ct", trials=0)


def test_a_damaged_store_is_refused_and_left_as_it_is(model, tmp_path, home):
    home.mkdir()
    (home / "records.sqlite").write_text("damaged" * 99)
    with pytest.raises(crosstune.StoreError, match="Move it aside"):
        crosstune.tune(model, tmp_path / "out.ct")
    assert (home / "records.sqlite").read_text() == "damaged" * 99


def test_two_runs_share_a_store_while_one_has_its_workers_killed(model, tmp_path):
    runs = [started(model, tmp_path / f"{number}.ct", 40) for number in range(2)]
    wait_for_records(8, runs[0])
    workers = [x for x in runs[0].children() if "crosstune.worker" in x.cmdline()]
    for worker in workers:
        worker.kill()  # As Linux does when memory runs out.
    results = [json.loads(run.communicate()[0]) for run in runs]
    assert workers and [result["trials"] for result in results] == [40, 40] and stored() == 80


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        (
            "4:cpu,cpuacct:/x",
            {"cpu/x/cpu.cfs_quota_us": "400", "cpu/x/cpu.cfs_period_us": "100"},
            4,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 16),
    ],
)
def test_a_cpu_quota_caps_the_cores(groups, files, cores, tmp_path, monkeypatch):
    for name, text in (files | {"own": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cpu, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cpu, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(16)))
    assert cpu.usable_cores() == cores


def test_a_run_under_a_quota_tunes_for_that_many_threads(model, tmp_path, monkeypatch):
    (tmp_path / "cpu.max").write_text("100000 100000\n")
    monkeypatch.setattr(cpu, "_CGROUPS", tmp_path)
    result = crosstune.tune(model, tmp_path / "out.ct", trials=0)
    assert result.threads == crosstune.load(result.path).threads == 1
