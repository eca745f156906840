"""Times this bundle's candidates, and writes a file for `crosstune data import`.

Run again, it goes on from where it stopped.
"""

from __future__ import annotations

import argparse
import io
import json
import math
import sys
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from crosstune.errors import CrosstuneError, UsageError
from crosstune.files import replacing
from crosstune.kernel.types import Kernel
from crosstune.measure.agent import Agent, TimerSetup, record_of
from crosstune.measure.host import target_of
from crosstune.records import codec
from crosstune.records.logs import results
from crosstune.records.logs.reader import is_log, names_its_devices, read_log
from crosstune.records.types import Candidate, Device, Record
from crosstune.sites import bundle
from crosstune.space.candidates import Space


def _device(agent: Agent, built_for: Device) -> Device:
    """Code depends on the target and the threads. All else in a record is this machine's own."""
    machine = agent.describe(built_for.kind == "gpu")
    threads = built_for.threads if built_for.kind == "cpu" else None
    target = target_of(built_for)
    if machine.emulated:
        raise UsageError(f"This is {machine.processor}, whose timings say nothing of a real one.")
    try:
        device = machine.device(target, threads)
    except UsageError:
        raise UsageError(f"This machine cannot run the bundle, which is for {target}.") from None
    if threads not in (None, device.cores):
        print(f"It is built for {threads} threads, and there are {device.cores} cores here.")
    return device


def _earlier(out: Path) -> list[Record]:
    """The file is written anew without a last piece that was cut off, so that it can grow."""
    if not out.exists() or not out.stat().st_size:
        return []
    if not (is_log(out) and names_its_devices(out)):
        raise UsageError(f"{out} is not the result of a bundle. Name another file.")
    entries = list(read_log(out, Device("")))
    records = [entry for entry in entries if isinstance(entry, Record)]
    if any(not isinstance(entry, Record) for entry in entries[:-2]):
        raise UsageError(f"{out} is damaged, or from a newer release. Name another file.")
    if len(records) < len(entries):
        with replacing(out) as file:
            results.write(file, records)
    return records


def _append(out: Path, records: Iterable[Record]) -> None:
    results.write(piece := io.BytesIO(), records)
    with out.open("ab") as file:
        file.write(piece.getvalue())


def _rival(
    costs: Mapping[Candidate, float], built: Iterable[Candidate], device: Device
) -> tuple[Any, ...]:
    """The cost to beat and, on a CPU, the fastest of the batch's own to be timed against."""
    timed = [x for x in built if device.kind == "cpu" and costs.get(x, math.inf) < math.inf]
    if not timed:
        return (min(costs.values(), default=math.inf),)
    leader = min(timed, key=costs.__getitem__)
    return costs[leader], leader


def run(path: Path, out: Path) -> None:
    with zipfile.ZipFile(path) as archive, closing(Agent()) as agent:
        plan, batches = json.loads(archive.read(bundle.PLAN)), bundle.read_batches(archive)
        device = _device(agent, codec.decode_device(plan["device"]))
        setup, earlier = TimerSetup(device, archive.read(bundle.PROBES)), _earlier(out)
        if device.kind == "cpu" and device.threads <= device.cores:
            device = replace(device, speeds=agent.probe(setup))
        costs: dict[Kernel, dict[Candidate, float]] = {k: {} for batch in batches for k, _ in batch}
        for record in earlier:
            if record.device == device and record.kernel in costs:
                costs[record.kernel][record.candidate] = record.cost
        for number, batch in enumerate(batches):
            library, records = archive.read(bundle.batch_names(number)[1]), []
            try:
                for kernel, candidate in batch:
                    own, space = costs[kernel], Space(kernel, device)
                    if candidate not in own and candidate in space:
                        rival = _rival(own, [x for k, x in batch if k == kernel], device)
                        outcome = agent.time(setup, library, kernel, candidate, *rival)
                        records += [record_of(space.features(candidate), outcome, plan["versions"])]
                        own[candidate] = records[-1].cost
            finally:
                if records:
                    _append(out, records)
            print(f"batch {number + 1} of {len(batches)}", file=sys.stderr, flush=True)
    timed = [cost for own in costs.values() for cost in own.values()]
    print(
        f"{out} has {len(timed)} trials of this bundle, of which {timed.count(math.inf)} failed. "
        f"Import it with `crosstune data import`, and build with --trials 0 --device "
        f"{json.dumps(device.name)}."
    )


def main(path: Path) -> None:
    parser = argparse.ArgumentParser(path.name, description=__doc__)
    parser.add_argument("out", nargs="?", type=Path, default=Path(f"{path.stem}.log.gz"))
    out = parser.parse_args().out
    try:
        run(path, out)
    except KeyboardInterrupt:
        parser.exit(130, f"Interrupted. {out} has what was timed, and another run goes on.\n")
    except zipfile.BadZipFile as error:
        parser.exit(2, f"{path} is damaged ({error}). Copy it again.\n")
    except (CrosstuneError, OSError) as error:
        parser.exit(2, f"{error}\n")
