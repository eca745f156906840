"""A Ray cluster. All its nodes build, and those that are alike time.

Each node has one actor, or one for each GPU, which holds the node's CPUs for the whole run. So
neither another of Ray's jobs nor one of our builds runs beside a timing.
"""

from __future__ import annotations

import contextlib
import logging
import socket
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from crosstune.compiler.backends import BACKENDS
from crosstune.compiler.builders import Builders, Built, LocalBuilders
from crosstune.errors import CrosstuneError, RemoteError
from crosstune.measure.agent import TimerSetup
from crosstune.measure.host import Machine
from crosstune.records.types import Choice, Device
from crosstune.sites.address import SiteAddress
from crosstune.sites.ray_actor import NodeAgent
from crosstune.sites.site import Site

_USUAL_PORT = 10001
_CONNECTING_S, _MOST_TRIES = 10.0, 4
_STARTING_S = 45.0  # A node that is still busy with other work by then is passed over.
_BUILDS_PER_CORE = 2  # In one call.


@dataclass(eq=False)
class _Member:
    actor: Any
    machine: Machine
    cores: int
    alive: bool = True


def _connect(url: str) -> Any:
    for tries_left in reversed(range(_MOST_TRIES)):
        try:
            return ray.init(
                url,
                allow_multiple=True,  # The caller may be using Ray too.
                runtime_env={"py_modules": [str(Path(__file__).parents[1])]},
                logging_level=logging.ERROR,
                log_to_driver=False,
            )
        except ConnectionAbortedError as error:
            # Ray's server forks beside gRPC's threads, and now and then the child dies of it.
            if not tries_left or "Starting Ray client server failed" not in str(error):
                raise


class RaySite(Site):
    def __init__(self, address: SiteAddress, with_gpu: bool) -> None:
        self._address, port = address, address.port or _USUAL_PORT
        host = f"[{address.host}]" if ":" in address.host else address.host
        try:
            # Ray itself would try for minutes.
            socket.create_connection((address.host, port), _CONNECTING_S).close()
            self._client = _connect(f"ray://{host}:{port}")
        except (OSError, RuntimeError, ValueError) as error:
            raise RemoteError(
                f"{address}: Ray cannot be reached there ({_gist(error)}). Give the port of its "
                f"client server, usually {_USUAL_PORT}, and use the same Python and Ray as it does."
            ) from None
        try:
            self._members = self._enlist(with_gpu)
        except BaseException:
            self.close()
            raise

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            with self._client:
                yield
        except ConnectionError as error:
            raise self._lost(f"the cluster is lost ({_gist(error)})") from None

    def _lost(self, what: str) -> RemoteError:
        return RemoteError(
            f"{self._address}: {what}. What was measured is stored, so run the same command again."
        )

    def _enlist(self, with_gpu: bool) -> list[_Member]:
        asked, members, faults = {}, [], []
        with self._connected():
            for node in ray.nodes():
                cores, gpus = (int(node["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
                gpus *= with_gpu
                name = f"{node['NodeManagerHostname']} ({node['NodeID'][:8]})"
                for _ in range(max(gpus, 1) if node["Alive"] and cores else 0):
                    share = cores // max(gpus, 1)
                    pinned = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
                    needs = {"num_cpus": share, "num_gpus": min(gpus, 1)}
                    actor = (
                        ray.remote(NodeAgent).options(**needs, scheduling_strategy=pinned).remote()
                    )
                    asked[actor.answer.remote("describe", [bool(gpus)])] = (
                        actor,
                        name,
                        max(share, 1),
                    )
            if asked:
                ray.wait(list(asked), num_returns=len(asked), timeout=_STARTING_S)
            for call, (actor, name, cores) in asked.items():
                try:
                    machine = self._unpacked(ray.get(call, timeout=0.1))
                    members.append(_Member(actor, machine._replace(host=name), cores))
                except (ray.exceptions.RayError, RemoteError) as error:
                    busy = isinstance(error, ray.exceptions.GetTimeoutError)
                    faults.append(f"{name}: {'it is busy' if busy else _gist(error)}")
                    ray.kill(actor)
        if not members:
            raise RemoteError(
                f"{self._address}: no node can be used ({'; '.join(faults) or 'none has a CPU'}). "
                "A node needs all its CPUs free, and NumPy."
            )
        for fault in faults:
            warnings.warn(f"{self._address}: passing over {fault}.", stacklevel=1)
        return members

    def _unpacked(self, answer: tuple[str, Any]) -> Any:
        if answer[0]:
            raise RemoteError(f"{self._address}: {answer[0]}")
        return answer[1]

    def machines(self) -> list[Machine]:
        return [member.machine for member in self._members]

    def builders(self, device: Device) -> Builders:
        """Those nodes build whose code generator is the same as this machine's."""
        versions = BACKENDS[device.kind].versions()
        jobs = {member: (device, member.cores, versions) for member in self._members}
        able = [member for member, can in self.each("start_builders", jobs) if can]
        return _ClusterBuilders(self, able, device) if able else LocalBuilders(device)

    def ask(
        self, device: Device, method: str, jobs: Sequence[Sequence[Any]], stop: Callable[[], bool]
    ) -> Iterator[Any]:
        alike = [member for member in self._members if member.machine.has(device)]
        # A batch's jobs share their code, which then travels once.
        large = {id(x): x for job in jobs for x in job if isinstance(x, bytes | TimerSetup)}
        with self._connected():
            stored = {key: ray.put(value) for key, value in large.items()}

        def submit(member: _Member, numbers: list[int]) -> Any:
            return member.actor.call.remote(
                method, *(stored.get(id(x), x) for x in jobs[numbers[0]])
            )

        answers: dict[int, Any] = {}
        due = 0
        for (number,), answer in self.spread(alike, range(len(jobs)), submit, stop):
            answers[number] = answer
            while due in answers:
                yield answers.pop(due)
                due += 1
        if due < len(jobs) and not stop():
            raise self._lost(f"no node with {device.name} is left")

    def each(self, method: str, jobs: Mapping[_Member, Sequence[Any]]) -> list[tuple[_Member, Any]]:
        """The answers of those that live."""
        with self._connected():
            calls = {x: x.actor.answer.remote(method, job) for x, job in jobs.items() if x.alive}
        answers = [(member, self._answer(member, call)) for member, call in calls.items()]
        return [(member, answer) for member, answer in answers if member.alive]

    def spread(
        self,
        members: Sequence[_Member],
        items: Sequence[Any],
        submit: Callable[[_Member, list[Any]], Any],
        stop: Callable[[], bool],
        size: Callable[[_Member], int] = lambda member: 1,
    ) -> Iterator[tuple[list[Any], Any]]:
        """Gives each idle member a few items. Those of one that dies go to the others."""
        waiting = deque(items)
        busy: dict[Any, tuple[_Member, list[Any]]] = {}
        while True:
            with self._connected():
                for member in members:
                    idle = member.alive and all(member is not x for x, _ in busy.values())
                    if idle and waiting and not stop():
                        own = [waiting.popleft() for _ in range(min(size(member), len(waiting)))]
                        busy[submit(member, own)] = member, own
                if not busy:
                    return
                (call,), _ = ray.wait(list(busy), num_returns=1)
            member, own = busy.pop(call)
            answer = self._answer(member, call)
            if member.alive:
                yield own, answer
            else:
                waiting.extendleft(reversed(own))

    def _answer(self, member: _Member, call: Any) -> Any:
        with self._connected():
            try:
                return self._unpacked(ray.get(call))
            except ray.exceptions.RayError as error:
                member.alive = False
                text = f"{self._address}: going on without {member.machine.host}: {_gist(error)}"
                warnings.warn(text, stacklevel=1)
                return None

    def close(self) -> None:
        """The actors end with the connection."""
        if client := self._client:
            self._client = None
            client.disconnect()


class _ClusterBuilders(Builders):
    def __init__(self, site: RaySite, members: Sequence[_Member], device: Device) -> None:
        self._site, self._members, self._device = site, members, device
        self._ready = False
        self._spare: Builders | None = None  # This machine's, once no node is left to build.

    def build(self, programs: Iterable[Choice], stop: Callable[[], bool]) -> Iterator[Built]:
        left = dict.fromkeys(programs)
        for own, outcomes in self._site.spread(
            self._members,
            list(left),
            lambda member, own: member.actor.answer.remote("build", [own]),
            stop,
            lambda member: _BUILDS_PER_CORE * member.cores,
        ):
            for program, outcome in zip(own, outcomes, strict=True):
                del left[program]
                yield program, outcome
        if left and not stop():
            self._spare = self._spare or LocalBuilders(self._device)
            yield from self._spare.build(list(left), stop)

    def wait_until_ready(self) -> None:
        if not self._ready:
            self._site.each("wait_for_builders", dict.fromkeys(self._members, ()))
            self._ready = True

    def close(self) -> None:
        if self._spare:
            self._spare.close()


def _gist(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    last = isinstance(error, CrosstuneError | ConnectionError) or "Traceback" in str(error)
    return lines[-1 if last else 0].strip().rstrip(".")[:300]
