import contextlib
import csv
import dataclasses
import gzip
import json
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import crosstune
from crosstune.commands import data
from crosstune.records import parquet
from crosstune.records.logs import results
from crosstune.records.store import Store
from tests.needs import require
from tests.records import samples
from tests.records.logs import WORKLOAD_LINE, ansor_line, metaschedule_line

PUBLIC = Path(__file__).parents[3] / "shared" / "data"


def imported(*paths, device="V100", properties=None):
    result = data.import_logs(paths, device, properties, lambda *_: None, lambda *_: None)
    return dataclasses.astuple(result)


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my lögs"
    (folder / "database").mkdir(parents=True)
    lines = [
        ansor_line(2),
        ansor_line(4),
        ansor_line(4),
        ansor_line(8, [1e10], 2),
        ansor_line()[:50],
    ]
    (folder / "ansor.txt").write_text("\n".join(lines))
    (folder / "database" / "database_tuning_record.json").write_text(metaschedule_line())
    (folder / "database" / "database_workload.json").write_text(WORKLOAD_LINE)
    (folder / "LICENSE").write_text("Free to use.")
    (folder / "picture.png").write_bytes(bytes(range(256)))
    return folder


def test_a_folder_is_imported_once(folder):
    assert imported(folder) == (3, 1, 1, 1)
    assert imported(folder, device="v100") == (0, 0, 1, 5)
    assert imported(folder / "ansor.txt", device="K80") == (2, 1, 1, 1)
    counts = [(s.device.name, s.device.cores, s.kernels, s.records, s.failed) for s in data.stats()]
    assert counts == [("V100", 80, 2, 3, 1), ("K80", 13, 1, 2, 1)]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("LICENSE", "not a tuning log"),
        ("picture.png", "not a tuning log"),
        ("none", "cannot be read"),
    ],
)
def test_one_bad_path_refuses_the_whole_import(folder, name, message):
    with pytest.raises(crosstune.UsageError, match=f"{name}: .*{message}"):
        imported(folder / "ansor.txt", folder / name)
    assert data.stats() == []


def test_a_log_needs_a_device(folder):
    with pytest.raises(crosstune.UsageError, match="--device"):
        imported(folder, device=None)


def test_a_new_device_keeps_the_properties_that_it_was_given(folder, tmp_path):
    described = tmp_path / "device.toml"
    described.write_text('kind = "gpu"\ncores = 46\nwarp_size = 32\n')
    imported(folder / "ansor.txt", device="My GPU", properties=described)
    imported(folder, device="my gpu")
    imported(folder, device="other")
    devices = [(s.device.name, s.device.kind, s.device.cores) for s in data.stats()]
    assert devices == [("My GPU", "gpu", 46), ("other", "unknown", 0)]
    for text in ("cores = 47", "cores = -1", "cores = '8'", "speed = 1", "kind = 'tpu'", "{"):
        described.write_text(text)
        with pytest.raises(crosstune.UsageError, match=r"device\.toml"):
            imported(folder, device="My GPU" if "47" in text else "new", properties=described)


def test_an_export_opens_whole_in_another_store(folder, tmp_path, monkeypatch):
    imported(folder)
    with Store() as store:
        store.add([samples.record(3), samples.record(4, size=9)])
        before = list(store.all_records())
    assert data.export(str(tmp_path / "all.parquet")) == 6
    assert imported(tmp_path / "all.parquet") == (0, 0, 0, 6)
    monkeypatch.setenv("CROSSTUNE_HOME", str(tmp_path / "elsewhere"))
    assert imported(tmp_path / "all.parquet", device=None) == (5, 1, 0, 0)
    with Store() as store:
        assert list(store.all_records()) == before


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 0x55]) + content[at + 1 :]


def test_no_damaged_byte_of_parquet_is_read_as_other_records(tmp_path):
    records, path = [samples.record(3), samples.record(4, size=9)], tmp_path / "all.parquet"
    with path.open("wb") as file:
        parquet.write(file, records)
    whole = path.read_bytes()
    assert list(parquet.read(path)) == records
    for at in range(len(whole)):
        path.write_bytes(flipped(whole, at))
        with contextlib.suppress(crosstune.UsageError):
            assert list(parquet.read(path)) == records, at


def test_damaged_newer_and_foreign_parquet_is_refused(folder, tmp_path):
    imported(folder)
    path = tmp_path / "all.parquet"
    data.export(str(path))
    whole, table = path.read_bytes(), pq.read_table(path)
    column = pq.read_metadata(path).row_group(0).column(0)
    at = column.data_page_offset + column.total_compressed_size - 5
    for content in (whole[:-100], flipped(whole, at)):
        path.write_bytes(content)
        with pytest.raises(crosstune.UsageError, match="damaged"):
            imported(path)
    for metadata, message in (({"crosstune.records": "2"}, "Upgrade"), ({}, "not a tuning log")):
        pq.write_table(table.replace_schema_metadata(metadata), path)
        with pytest.raises(crosstune.UsageError, match=message):
            imported(path)


def test_an_export_never_replaces_the_store(home):
    with pytest.raises(crosstune.UsageError, match="the store itself"):
        data.stats()
        data.export(str(home / "records.sqlite"))


def test_the_commands(folder):
    def run(*arguments):
        command = [sys.executable, "-m", "crosstune", "data", *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True)

    result = run("import", folder, "--device", "mi50", "--json")
    assert json.loads(result.stdout) == {"records": 3, "failed": 1, "skipped": 1, "duplicates": 1}
    assert "ansor.txt: line 5 is skipped" in result.stderr
    assert run("stats").stdout.splitlines()[-1].split() == ["MI50", "gfx906", "2", "3", "1"]
    assert json.loads(run("stats", "--json").stdout)["devices"][0]["device"]["warp_size"] == 64


def test_public_samples_give_the_counts_in_their_manifest():
    require(PUBLIC.exists(), "the public logs beside the checkout")
    with (PUBLIC / "MANIFEST.tsv").open() as manifest:
        files = list(csv.DictReader(manifest, delimiter="\t"))
    chosen = [
        f for f in files if f["file"].startswith("format-samples") and "workload" not in f["file"]
    ]
    assert chosen
    for number, file in enumerate(chosen):
        records, failed, skipped, duplicates = imported(PUBLIC / file["file"], device=f"d{number}")
        assert (records + failed + duplicates, skipped) == (int(file["rows"]), 0), file["file"]
        assert records <= int(file["valid"]) <= records + duplicates, file["file"]


def test_our_own_log_keeps_its_devices_and_skips_changed_or_newer_lines(tmp_path):
    records, path = [samples.record(tile) for tile in (1, 2, 4, 8)], tmp_path / "records.log.gz"
    with path.open("wb") as file:
        results.write(file, records)
    lines = gzip.decompress(path.read_bytes()).decode().splitlines()
    lines[1] = lines[1].replace('"ok"', '"crash"')
    lines[2] = lines[2].replace('{"crosstune": 1', '{"crosstune": 2')
    lines[3] = json.dumps(json.loads(lines[3]), sort_keys=True)
    path.write_text("\n".join(lines))
    reasons = []
    data.import_logs([path], None, None, lambda _, x: reasons.append(x.reason), lambda *_: None)
    assert "not as it was written" in reasons[0] and "newer release" in reasons[1]
    with Store() as store:
        assert list(store.all_records()) == [records[0], records[3]]


@pytest.mark.parametrize("order", ["riv", "vri", "vir"])
def test_an_ansor_log_is_read_whatever_the_order_of_its_keys(order, tmp_path):
    row = json.loads(ansor_line())
    (tmp_path / "reordered").write_text(json.dumps({key: row[key] for key in order}))
    (tmp_path / "plain").write_text(ansor_line())
    assert imported(tmp_path / "reordered", tmp_path / "plain") == (1, 0, 0, 1)


@pytest.mark.parametrize("keys", [("input", "result"), ("i", "r")])
def test_an_autotvm_log_is_named_alone_in_a_folder_and_among_other_lines(keys, folder):
    values = ["llvm", "dense_pack.x86", [["TENSOR", [1, 8], "float32"]], {}], [[0.002], 0, 1.5, 1]
    line = json.dumps(dict(zip(keys, values, strict=True)) | {"config": {"index": 7}})
    (log := folder / "old.log").write_text(line)
    with pytest.raises(crosstune.UsageError, match=r"old\.log: it is AutoTVM's"):
        imported(log)
    with pytest.warns(UserWarning, match=r"old\.log is skipped: it is AutoTVM's"):
        assert imported(folder) == (3, 1, 1, 1)
    log.write_text(f"{line}\n{ansor_line()}")
    skips = []
    data.import_logs([log], "V100", None, lambda _, entry: skips.append(entry), lambda *_: None)
    assert [(x.line, "AutoTVM" in x.reason) for x in skips] == [(1, True)]
