"""The names, arguments, flags and JSON keys that a release has had. None may go.

`surface.json` lists them. Whatever is added to the public interface is added there too.
"""

import dataclasses
import importlib
import inspect
import json
import typing
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import crosstune
from crosstune.cli.main import app
from crosstune.commands import (
    adapt,
    bench,
    bundle,
    collect,
    data,
    doctor,
    evaluate,
    generate,
    profile,
    train,
)
from crosstune.integrations import pytorch
from crosstune.tuning import tune

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "surface.json").read_text())
MODULES = "crosstune", "crosstune.integrations.metaschedule", "crosstune.integrations.pytorch"
# Members that the tuner uses and the user docs do not show. They may change.
INTERNAL = {
    *(f"crosstune.Model.{x}" for x in ("signature", "executor", "manifest", "probe")),
    *(f"crosstune.Model.{x}" for x in ("is_on_gpu", "is_in_parts", "is_language_model")),
    "crosstune.Sequence.extend_keeping",
}
# The commands that take long. Each prints what this function returns.
RESULTS = {
    "tune": tune.run_tuning,
    "bench": bench.bench,
    "profile": profile.profile,
    "generate": generate.generate,
    "bundle": bundle.bundle,
    "collect": collect.collect,
    "train": train.train,
    "adapt": adapt.adapt_to_machine,
    "adapt --device": adapt.adapt_to_records,
    "evaluate": evaluate.evaluate,
    "data prune": data.prune,
}
QUICK = {
    "info": ["info", HERE / "fixtures/model.ct"],
    "doctor": ["doctor"],
    "devices": ["devices"],
    "data import": ["data", "import", HERE / "fixtures/bundle.log.gz"],
    "data stats": ["data", "stats"],
}


def arguments(function):
    """A position, where it can be passed by one, and whether it has to be passed."""
    found = {}
    for place, x in enumerate(inspect.signature(function).parameters.values()):
        found[x.name] = [None if x.kind is x.KEYWORD_ONLY else place, x.default is x.empty]
    return found


def python_surface():
    model, found = crosstune.load(HERE / "fixtures/model.ct"), {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = arguments(value) if inspect.isfunction(value) else {}
            if not inspect.isclass(value):
                continue
            if issubclass(value, Exception):
                found |= {f"{path} is a {base.__name__}": {} for base in value.__mro__[1:-3]}
            elif dataclasses.is_dataclass(value):
                found |= {f"{path}.{field.name}": {} for field in dataclasses.fields(value)}
            elif name == "MambaModel":  # TVM wraps the class.
                found |= _members(path, value._cls, ("__init__",))
            else:
                found |= _members(path, value, ("__call__",))
    for instance in (model, crosstune.TunedKernel(model, None)):
        names = (name for name in vars(instance) if name[0] != "_")
        found |= {f"crosstune.{type(instance).__name__}.{name}": {} for name in names}
    found |= {f"TensorInfo.{x}": {} for x in model.get_inputs()[0]._fields}
    found = {name: x for name, x in found.items() if name not in INTERNAL}
    return found | {f"torch.compile option {x}": {} for x in pytorch._OPTIONS}


def _members(path, kind, special):
    own = {name: x for name, x in vars(kind).items() if name[0] != "_" or name in special}
    return {f"{path}.{n}": arguments(x) if inspect.isfunction(x) else {} for n, x in own.items()}


def command_surface(command=None, path="crosstune"):
    """Each command's flags and positions, with whether they have to be given."""
    command = command or typer.main.get_command(app)
    positions = [x for x in command.params if x.param_type_name == "argument"]
    options = [x for x in command.params if x.param_type_name == "option"]
    own = {f"argument {n}": [n, x.required] for n, x in enumerate(positions)}
    own |= {flag: [None, x.required] for x in options for flag in (*x.opts, *x.secondary_opts)}
    found = {path: own}
    for name, inner in getattr(command, "commands", {}).items():
        found |= command_surface(inner, f"{path} {name}")
    return found


def keys_of_type(kind, prefix=""):
    if dataclasses.is_dataclass(kind):
        for name, inner in typing.get_type_hints(kind).items():
            yield prefix + name
            yield from keys_of_type(inner, f"{prefix}{name}.")
    for inner in typing.get_args(kind):
        yield from keys_of_type(inner, prefix)


def keys_of_value(value, prefix=""):
    for name, inner in value.items() if isinstance(value, dict) else ():
        yield prefix + name
        yield from keys_of_value(inner, f"{prefix}{name}.")
    for inner in value if isinstance(value, list) else ():
        yield from keys_of_value(inner, prefix)


def breaks(released, today):
    """What a program that was written against `released` could stumble on."""
    for name, before in released.items():
        if (now := today.get(name)) is None:
            yield f"{name} is gone"
            continue
        for argument, (place, _) in before.items():
            if argument not in now or place not in (None, now[argument][0]):
                yield f"{name}: {argument} is gone or has moved"
        for argument, (_, required) in now.items():
            if required and not before.get(argument, (None, False))[1]:
                yield f"{name}: {argument} has become required"


@pytest.mark.parametrize(
    ("part", "surface"), [("python", python_surface), ("commands", command_surface)]
)
def test_nothing_public_is_gone_and_nothing_is_unlisted(part, surface):
    today = surface()
    assert not list(breaks(RELEASED[part], today))
    assert today == RELEASED[part], "Add what is new to surface.json."


def test_a_break_would_be_seen():
    released = {"f": {"a": [0, True], "b": [1, False], "c": [None, False]}, "g": {}}
    assert not list(breaks(released, {"f": released["f"] | {"c": [2, False]}, "g": {}, "h": {}}))
    today = {"f": {"b": [0, True], "d": [None, True]}}
    assert len(list(breaks(released, today))) == 6


def test_no_json_key_is_gone(monkeypatch):
    monkeypatch.setattr(doctor, "_BURSTS", 2)
    today = {}
    for name, words in QUICK.items():
        printed = CliRunner().invoke(app, [*map(str, words), "--json"], catch_exceptions=False)
        today[name] = set(keys_of_value(json.loads(printed.stdout)))
    for name, function in RESULTS.items():
        result = eval(function.__annotations__["return"], function.__globals__)
        today[name] = set(keys_of_type(result))
    gone = {name: set(keys.split()) - today[name] for name, keys in RELEASED["json"].items()}
    assert not any(gone.values()), gone
