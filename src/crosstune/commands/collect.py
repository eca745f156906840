"""`collect`: measures a spread of candidates for training."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from crosstune.errors import UsageError
from crosstune.frontend.importer import import_uniform
from crosstune.frontend.source import open_model
from crosstune.kernel.types import Kernel, Shape
from crosstune.knowledge.base import KnowledgeBase, learning_seconds, shipped
from crosstune.knowledge.policy import trained_policy
from crosstune.records.store import Store
from crosstune.records.types import Device, Status
from crosstune.search import collection
from crosstune.search.seeds import known_winners
from crosstune.search.tuner import Tuner
from crosstune.sites.placement import Placement
from crosstune.sites.runner import LiveRunner
from crosstune.tuning.budget import Budget

_EXIT_S = 1.0


@dataclass(frozen=True)
class CollectResult:
    records: int  # New and valid.
    failed: int
    trials_reused: int  # Found in the store for these kernels and this device.
    kernels: int  # Those that have a record.
    noise: float | None  # The median share by which two timings of one candidate differ.
    learned: bool
    elapsed_s: float
    cpu: str
    target: str
    threads: int
    interrupted: bool


def kernels_of(
    models: Sequence[str], shapes: Mapping[str, Shape], device: Device, precision: str | None = None
) -> list[Kernel]:
    """With no models, those of the varied networks that the shipped knowledge base learnt from."""
    if not models:
        if shapes or precision:
            option = "--shape fixes a model's input" if shapes else "--precision is a model's"
            raise UsageError(f"{option}. Name the model too.")
        return list(known_winners(shipped(device.kind).exemplars, device))
    sources = [open_model(model, shapes) for model in models]
    networks = (import_uniform(source, device, precision) for source in sources)
    return list(dict.fromkeys(kernel for network in networks for kernel in network.kernels))


def collect(
    kernels: Iterable[Kernel],
    place: Placement,
    budget: Budget,
    most_trials: int | None,
    seed: int,
    learns: bool,
    on_progress: Callable[[int, float], None],
) -> CollectResult:
    """`on_progress` gets the trials made and the seconds left."""
    device = place.device
    with budget.deferring_interrupt(), Store() as store:
        base = KnowledgeBase(
            store, seed=seed, learns=learns, stop=budget.was_interrupted, kind=device.kind
        )
        with LiveRunner(device, place.site) as runner:
            runner.start_timer()
            model, initialiser = trained_policy(base.open(budget.seconds), seed, device.kind)

            def report() -> None:
                on_progress(tuner.trials, budget.remaining_s())

            calls = dict.fromkeys(kernels, 1)
            tuner: Tuner = Tuner(
                calls,
                device,
                runner,
                store,
                most_trials=most_trials,
                seed=seed,
                on_record=report,
                initialiser=initialiser,
            )
            learning_s = learning_seconds(budget.seconds) * base.learns
            collection.collect_records(
                tuner, model, seed, lambda: budget.spent(learning_s + _EXIT_S)
            )
        left_s = min(learning_s, budget.remaining_s() - _EXIT_S)
        learned = base.learn(tuner.earlier, tuner.fresh, tuner.winners(), left_s)
    valid = sum(record.status is Status.OK for record in tuner.fresh)
    return CollectResult(
        records=valid,
        failed=tuner.trials - valid,
        trials_reused=tuner.trials_reused,
        kernels=sum(task.trials > 0 for task in tuner.tasks.values()),
        noise=collection.noise(tuner.records),
        learned=learned,
        elapsed_s=budget.elapsed_s(),
        cpu=device.name,
        target=device.isa,
        threads=device.threads,
        interrupted=budget.interrupted,
    )
