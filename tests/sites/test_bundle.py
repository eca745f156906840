import json
import subprocess
import zipfile

import pytest
from typer.testing import CliRunner

import crosstune
from crosstune.cli.main import app
from crosstune.compiler import toolchain
from crosstune.compiler.backends import BACKENDS
from crosstune.measure.agent import TimerSetup
from crosstune.measure.host import host_device
from crosstune.records.store import Store
from crosstune.sites import bundle
from tests.sites.contract import RNG, SPACE, planted, trials
from tests.sites.servers import bare_python


def command(*words):
    result = CliRunner().invoke(app, [*map(str, words), "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


def run(python, *arguments):
    return subprocess.run([python, *arguments], capture_output=True, text=True, env={})


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return bare_python(tmp_path_factory.mktemp("bare"))


def packed(folder, library, programs):
    backend = BACKENDS["cpu"]
    setup = TimerSetup(SPACE.device, backend.probes(SPACE.device))
    with (folder / "b.pyz").open("wb") as file:
        return bundle.write_bundle(file, setup, {}, [(x, library) for x in programs], None)


def test_a_machine_is_tuned_for_without_ever_being_reached(python, layer, tmp_path):
    path, log, device = tmp_path / "b.pyz", tmp_path / "b.log.gz", host_device()
    assert command("bundle", layer, "-o", path, "--trials", 8)["candidates"] == 8
    assert "8 trials of this bundle, of which 0 failed" in run(python, path, log).stdout
    log.write_bytes(log.read_bytes()[:-200])  # As if the power had failed.
    assert "8 trials of this bundle" in run(python, path, log).stdout
    assert command("data", "import", log)["records"] == 8

    result = crosstune.tune(layer, tmp_path / "out.ct", trials=0, device=device.name)
    assert (result.trials_reused, result.checked) == (8, True)
    with Store() as store, zipfile.ZipFile(result.path) as artifact:
        records = list(store.all_records())
        built = json.loads(artifact.read("manifest.json"))["kernels"][0]["candidate"]["decisions"]
    assert {record.device for record in records} == {device}
    assert dict(built) == dict(min(records, key=lambda record: record.cost).candidate.decisions)

    command("bundle", layer, "-o", path, "--trials", 8, "--device", device.name)
    (again,) = bundle.read_batches(zipfile.ZipFile(path))
    assert not {candidate for _, candidate in again} & {record.candidate for record in records}


def test_a_crash_is_a_record_and_another_file_is_never_overwritten(python, tmp_path):
    ((features, *_),) = trials(1)
    code = planted("*(volatile int *)8 = 0;", features, tmp_path)
    library = toolchain.link(SPACE.device.isa, [code])
    packed(tmp_path, library, [[(SPACE.kernel, features.candidate)]])
    assert "of which 1 failed" in run(python, tmp_path / "b.pyz", tmp_path / "log.gz").stdout
    done = run(python, tmp_path / "b.pyz", tmp_path / "bad.c")
    assert done.returncode == 2 and "not the result of a bundle" in done.stderr
    assert (tmp_path / "bad.c").read_text().startswith("void")
    done = run(bare_python(tmp_path / "empty", with_numpy=False), tmp_path / "b.pyz")
    assert done.returncode and "Make the bundle with --python 3." in done.stderr


def test_it_keeps_to_its_size_limit(tmp_path):
    programs = [[(SPACE.kernel, SPACE.sample(RNG))] for _ in range(40)]
    assert 25 < packed(tmp_path, RNG.randbytes(1 << 20), programs) < 30
    assert (tmp_path / "b.pyz").stat().st_size <= 30 << 20


@pytest.mark.parametrize(
    ("options", "message"),
    [({"trials": 0}, "no records of 'board'"), ({}, "Add --trials 0")],
)
def test_a_stored_device_needs_records_and_no_trials(options, message, layer, tmp_path):
    with pytest.raises(crosstune.UsageError, match=message):
        crosstune.tune(layer, tmp_path / "out.ct", device="board", **options)
