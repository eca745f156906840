import json
import platform
import threading
import time

import pytest
from typer.testing import CliRunner

from crosstune.cli.main import app
from crosstune.errors import UsageError
from crosstune.measure.agent import Agent
from crosstune.measure.host import host_device, this_machine
from crosstune.runtime import cpu
from crosstune.sites import placement
from crosstune.sites.address import parse_address
from tests.sites.contract import Contract


@pytest.fixture(scope="module")
def address():
    return "local"


class TestLocal(Contract):
    pass


def test_devices_lists_this_cpu_with_its_default_target_first():
    row = json.loads(CliRunner().invoke(app, ["devices", "--json"]).stdout)["devices"][0]
    device = host_device()
    assert (row["name"], row["targets"][0], row["cores"]) == (device.name, device.isa, device.cores)
    assert device.name in CliRunner().invoke(app, ["devices"]).stdout


def test_an_address_is_taken_apart():
    x = parse_address("ssh://me%40corp@[::1]:22/~/my%20folder/?python=/opt/c++/python")
    assert (x.user, x.host, x.port, x.path) == ("me@corp", "::1", 22, "~/my folder")
    assert x.options == {"python": "/opt/c++/python"}
    assert parse_address("ssh://Board").host == "Board"


@pytest.mark.parametrize(
    "text",
    [
        "",
        "board",
        "http://x",
        "ssh://",
        "ssh://x:port",
        "ssh://x?pyton=y",
        "ray://x/y",
        "ssh://[",
        3,
    ],
)
def test_a_bad_address_is_refused(text):
    with pytest.raises(UsageError, match="no place to measure on"):
        parse_address(text)


def test_a_password_is_refused_and_not_repeated():
    with pytest.raises(UsageError, match="password") as refusal:
        parse_address("ssh://me:secret@board")
    assert "secret" not in str(refusal.value)


def test_the_commonest_device_is_chosen_unless_one_is_named():
    machines = [this_machine(False)._replace(processor=name) for name in ("Zen", "Xeon", "Xeon")]

    def chosen(text):
        return placement._commonest(machines, parse_address(text), None, None)[1].name

    assert (chosen("ray://head"), chosen("ray://head?device=zen")) == ("Xeon", "Zen")
    with pytest.raises(UsageError, match="There are: Zen; Xeon"):
        chosen("ray://head?device=arm")


def test_agents_of_one_cpu_take_turns(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    events = []

    def take_a_turn():
        with Agent()._turn(host_device()):
            events.append("in")
            time.sleep(0.1)
            events.append("out")

    threads = [threading.Thread(target=take_a_turn) for _ in range(3)]
    for act in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            act(thread)
    assert events == ["in", "out"] * 3


@pytest.mark.parametrize(
    ("cpuinfo", "name"),
    [
        (
            "".join(
                f"CPU implementer\t: 0x41\nCPU part\t: {x}\n\n" for x in ("0xd05", "0xd0b") * 2
            ),
            "AArch64 (implementer 0x41, part 0xd05+0xd0b)",
        ),
        ("CPU implementer\t: 0x00\nCPU part\t: 0x051\n", "an emulated aarch64 CPU"),
        ("model name\t: AMD EPYC\nflags\t: avx2\n", "an emulated aarch64 CPU"),
    ],
)
def test_an_arm_cpu_is_named_by_its_parts(cpuinfo, name, monkeypatch):
    monkeypatch.setattr(cpu, "_cpuinfo", lambda: cpuinfo)
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    device = host_device()
    assert (device.name, device.isa, device.lanes, device.registers) == (name, "aarch64", 4, 32)
