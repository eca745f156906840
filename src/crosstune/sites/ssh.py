"""A machine that the user's own `ssh` reaches. The agent talks on that command's pipes."""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any

from crosstune.errors import RemoteError, UsageError
from crosstune.measure.host import Machine
from crosstune.sites import bootstrap, payload
from crosstune.sites.address import SiteAddress
from crosstune.sites.site import OneAgent
from crosstune.sites.wire import Wire

_PAUSES_S = (0, 1, 2, 4, 8, 15, 30)  # Before each try to connect again.
_MOST_DROPS = 3  # During one call.
_OPTIONS = (
    *("ClearAllForwardings=yes", "ForwardAgent=no", "ForwardX11=no", "RemoteCommand=none"),
    *("ConnectTimeout=15", "ServerAliveInterval=10", "ServerAliveCountMax=3"),
)
# A user's configuration may hand both to a shell, as in `ProxyCommand nc %h %p`.
_NAME = re.compile(r"[\w.:@][\w.:@-]*")


class _Dropped(Exception):
    pass


def _shell_path(path: str) -> str:
    """Quoted, but for a leading `~/` or `~USER/`, which the other machine's shell expands."""
    home = match[0] if (match := re.match(r"~[\w.-]*/", path, re.ASCII)) else ""
    return home + shlex.quote(path.removeprefix(home))


class _Connection:
    def __init__(self, address: SiteAddress) -> None:
        self._address, self._source = address, Path(bootstrap.__file__).read_bytes()
        start = f"import sys; exec(sys.stdin.buffer.read({len(self._source)}))"
        command = ["ssh", "-T", *(f"-o{option}" for option in _OPTIONS)]
        command += ["-l", address.user] if address.user else []
        command += ["-p", str(address.port)] if address.port else []
        python = _shell_path(address.options.get("python", "python3"))
        # Ctrl-C is for us to act on. A session of its own would keep ssh from asking for passwords.
        deaf = partial(signal.signal, signal.SIGINT, signal.SIG_IGN)
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [*command, "--", address.host, f"{python} -c {shlex.quote(start)}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            preexec_fn=deaf,
        )
        assert self._process.stdin and self._process.stdout
        self._in: IO[bytes] = self._process.stdout
        self._out: IO[bytes] = self._process.stdin
        self._wire = Wire(self._in, self._out)
        with self._watched():
            self._install()

    def _install(self) -> None:
        agent = payload.agent_archive()
        order = {"folder": self._address.path, "agent": hashlib.sha256(agent).hexdigest()[:16]}
        self._out.write(self._source + json.dumps(order).encode() + b"\n")
        self._out.flush()
        # A login script may print first.
        if not (line := next((x for x in self._in if x.startswith(bootstrap.GREETING)), b"")):
            raise EOFError
        facts = json.loads(line.removeprefix(bootstrap.GREETING))
        python, (libc, version) = ".".join(map(str, facts["python"])), facts["libc"]
        if tuple(facts["python"]) < payload.OLDEST_PYTHON or libc != "glibc":
            raise RemoteError(
                f"{self._address}: it has Python {python} on {libc or 'another C library'}, and "
                "the agent needs 3.11 or later on glibc. Name such a Python with ?python=PATH."
            )
        for part in facts["needs"]:
            content = agent
            if part == "numpy":
                glibc = int(version.split(".")[1])
                content = payload.numpy_wheel(python, facts["architecture"], glibc)[1]
            self._out.write(b"%d\n" % len(content) + content)

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(2)  # For its last words.
            self._errors.seek(0)
            lines = self._errors.read().decode(errors="replace").strip().splitlines()
            self.close()
            raise _Dropped(lines[-1].rstrip(".") if lines else "the connection ended") from None
        except BaseException:
            self.close()
            raise

    def call(self, method: str, arguments: Sequence[Any]) -> Any:
        with self._watched():
            self._wire.send((method, arguments))
            error, result = self._wire.receive()
        if error:
            raise RemoteError(f"{self._address}: {error}")
        return result

    def close(self) -> None:
        self._process.terminate()
        self._process.wait()
        for stream in (self._in, self._out, self._errors):
            with contextlib.suppress(OSError):
                stream.close()


class SshSite(OneAgent):
    def __init__(self, address: SiteAddress, with_gpu: bool) -> None:
        for name in filter(None, (address.user, address.host)):
            if not _NAME.fullmatch(name):
                raise UsageError(f"{address}: {name!r} is no name of a user or a host.")
        if not shutil.which("ssh"):
            raise UsageError(f"{address}: there is no `ssh` command here. Install OpenSSH's.")
        self._address, self._with_gpu = address, with_gpu
        try:
            self._machine = self._connect()
        except _Dropped as error:
            raise RemoteError(
                f"{address}: no agent can be started there ({error}). Check that `ssh` reaches it, "
                "and that it has python3. Name another Python with ?python=PATH."
            ) from None

    def _connect(self) -> Machine:
        self._connection = _Connection(self._address)
        machine: Machine = self._connection.call("describe", [self._with_gpu])
        return machine

    def machines(self) -> list[Machine]:
        return [self._machine]

    def call(self, method: str, arguments: Sequence[Any]) -> Any:
        for _ in range(_MOST_DROPS):
            try:
                return self._connection.call(method, arguments)
            except _Dropped as error:
                warnings.warn(f"{self._address}: {error}. Connecting again.", stacklevel=1)
                self._reconnect()
        raise self._lost(f"it went away {_MOST_DROPS} times over the same work")

    def _reconnect(self) -> None:
        for pause_s in _PAUSES_S:
            time.sleep(pause_s)
            try:
                machine = self._connect()
            except _Dropped as error:
                reason = str(error)
                continue
            if machine._replace(host=self._machine.host) != self._machine:
                raise self._lost("other hardware answers there now")
            return
        raise self._lost(reason)

    def _lost(self, reason: str) -> RemoteError:
        return RemoteError(
            f"{self._address}: it is lost ({reason}). What it measured is stored, so run the same "
            "command again when it is back."
        )

    def close(self) -> None:
        self._connection.close()
