"""A real sshd and a real Ray cluster, on loopback."""

import contextlib
import getpass
import importlib.util
import itertools
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
import venv
from pathlib import Path

import numpy as np
import psutil

from tests.needs import require

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
SSH = shutil.which("ssh")
RAY_HOST = "127.0.0.2"  # Ray would put the machine's outer address in the place of 127.0.0.1.


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for(host, port, seconds=90):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection((host, port), 1):
            return
        time.sleep(0.1)
    raise TimeoutError(f"nothing listens on {port}")


def kill_tree(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        for member in (parent, *parent.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


def bare_python(folder, with_numpy=True):
    """One with no crosstune, no TVM and no torch."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    for path in Path(np.__file__).parents[1].glob("numpy*") if with_numpy else ():
        (packages / path.name).symlink_to(path)
    return folder / "bin" / "python"


def ray_environment():
    """For the cluster and its clients alike."""
    return {
        "GRPC_ENABLE_FORK_SUPPORT": "0",  # With it, Ray's client server often fails to start.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_health_check_initial_delay_ms": "0",
        "RAY_health_check_period_ms": "500",
    }


class Sshd:
    """`ssh` in its folder knows it as the host `Board`, and knows no other."""

    def __init__(self, folder):
        require(SSHD and SSH, "OpenSSH's client and server")
        self.folder, self.port = folder, free_port()
        for key in ("host", "user"):
            command = "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key
            subprocess.run(command, check=True)
        (folder / "server").write_text(
            f"ListenAddress 127.0.0.1:{self.port}\nHostKey {folder}/host\nPidFile none\n"
            f"AuthorizedKeysFile {folder}/user.pub\nStrictModes no\nPasswordAuthentication no\n"
            f"UsePAM {'no' if os.getuid() else 'yes'}\n"
            f"SetEnv XDG_CACHE_HOME={folder}/cache TMPDIR={folder}\n"
        )
        (folder / "known").write_text(f"board {(folder / 'host.pub').read_text()}")
        (folder / "client").write_text(
            f"Host Board\n Port {self.port}\n User {getpass.getuser()}\n HostKeyAlias board\n"
            f" IdentityFile {folder}/user\n UserKnownHostsFile {folder}/known\n"
            "Host *\n HostName 127.0.0.1\n Port 1\n BatchMode yes\n"
        )
        (folder / "ssh").write_text(f'#!/bin/sh\nexec {SSH} -F {folder}/client "$@"\n')
        (folder / "ssh").chmod(0o755)
        self.address = f"ssh://Board?python={bare_python(folder / 'bare')}"
        if os.getuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)
        self.start()

    def start(self):
        command = SSHD, "-D", "-f", self.folder / "server", "-E", self.folder / "log"
        self.process = subprocess.Popen(command)
        wait_for("127.0.0.1", self.port)

    def kill(self):
        kill_tree(self.process)


class Cluster:
    """A head that does no work, and nodes of one CPU each."""

    def __init__(self, folder):
        require(importlib.util.find_spec("ray"), "Ray")
        self.folder, self._port, client = folder, free_port(), free_port()
        self.address, self.nodes = f"ray://{RAY_HOST}:{client}", []
        self._hosts = (f"127.0.0.{number}" for number in itertools.count(2))
        head = "--head", f"--port={self._port}", f"--ray-client-server-port={client}"
        self._head = self._start(0, *head, "--include-dashboard=false", "--disable-usage-stats")
        wait_for(RAY_HOST, client)

    def _start(self, cpus, *options, cores=None):
        command = [Path(sys.executable).with_name("ray"), "start", "--block", *options]
        command += [f"--node-ip-address={next(self._hosts)}", f"--num-cpus={cpus}", "--num-gpus=0"]
        command += ["--object-store-memory=100000000", "--min-worker-port=0", "--max-worker-port=0"]
        command += [f"--dashboard-agent-listen-port={free_port()}"]
        environment = {"RAY_TMPDIR": str(self.folder), "RAY_USAGE_STATS_ENABLED": "0"}
        process = subprocess.Popen(
            ["taskset", "-c", cores, *command] if cores else command,
            env=os.environ | environment | {"TMPDIR": str(self.folder), "PYTHONUNBUFFERED": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        lines = []
        for line in process.stdout:
            lines.append(line)
            if "--block" in line:
                return process
        raise RuntimeError("".join(lines))

    def add_node(self, cores=None):
        """A node that is held to some `cores` is another device."""
        self.nodes.append(self._start(1, f"--address={RAY_HOST}:{self._port}", cores=cores))

    def kill(self):
        for process in (*self.nodes, self._head):
            kill_tree(process)
