"""`export`: a tuned model as a shared library, with the C++ that runs it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from crosstune.errors import UsageError
from crosstune.files import replacing
from crosstune.rounding import stored
from crosstune.runtime.artifact import read_artifact
from crosstune.runtime.cpu import EXTENSIONS, INSTRUCTION_SETS, is_target, split_target
from crosstune.runtime.manifest import launches_of

_MARK = "// Written by `crosstune export`."
_FIXED = ("crosstune.hpp", "example.cpp")
_NAMES = ("model.hpp", "libmodel.so", "weights.bin", *_FIXED)
# Of each target's instructions, those that tell it from the one below, as GCC names them.
_TESTED = {"sse4_2": "sse4.2", "avx2": "avx2", "fma": "fma", "bmi2": "bmi2"}
_TESTED |= {name: name for name in ("avx512f", "avx512bw", "avx512dq", "avx512vl")}
_ARM_TESTS = {"dotprod": "(getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0"}


def export(path: Path, folder: Path) -> None:
    with read_artifact(path) as artifact:
        if is_target(target := artifact.manifest["target"]):
            weights = artifact.weights()
            header = "\n".join(_header(artifact.manifest, len(weights))).encode()
            sources = resources.files("crosstune.runtime") / "export"
            fixed = [(sources / name).read_bytes() for name in _FIXED]
            contents = header, artifact.library(), weights.tobytes(), *fixed
    if not is_target(target):
        raise UsageError(f"{path}: it is for {target}, and only a CPU's model can be exported.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        taken = [name for name in _NAMES if (folder / name).exists()]
        if taken and not (
            _NAMES[0] in taken and (folder / _NAMES[0]).read_bytes().startswith(_MARK.encode())
        ):
            raise UsageError(f"{folder} has a {taken[0]} of its own. Name another folder.")
        for name, content in zip(_NAMES, contents, strict=True):
            if name == "example.cpp" and name in taken:
                continue  # It is there to be edited.
            with replacing(folder / name) as file:
                file.write(content)
    except OSError as error:
        raise UsageError(
            f"{folder}: it cannot be written ({error.strerror}). Name a folder that is writable "
            "and has free space."
        ) from None


def _string(text: str) -> str:
    """A C++ literal, whatever the text."""
    plain = frozenset(range(32, 127)) - set(b'"\\?')
    return '"' + "".join(chr(x) if x in plain else f"\\{x:03o}" for x in text.encode()) + '"'


def _header(manifest: Mapping[str, Any], weight_bytes: int) -> Iterator[str]:
    isa, extensions = split_target(manifest["target"])
    features = [_TESTED[flag] for flag in sorted(INSTRUCTION_SETS[isa].flags & _TESTED.keys())]
    features += [EXTENSIONS[isa][name].feature for name in extensions]
    yield from (_MARK, "#pragma once", '#include "crosstune.hpp"', "")
    yield from ["#include <sys/auxv.h>", ""] * ("dotprod" in features)
    for kernel in manifest["kernels"]:
        yield from (f'extern "C" void {name}(int64_t, void **);' for name, _ in kernel["phases"])
    yield "\ninline const crosstune::Plan &model_plan() {\n  static const crosstune::Plan plan{"
    tests = [_ARM_TESTS.get(x, f'__builtin_cpu_supports("{x}")') for x in features]
    yield f"    {_string(manifest['target'])}, {' && '.join(tests) or 'true'},"
    sizes = manifest["threads"], weight_bytes, manifest["arena_bytes"], manifest["local_bytes"]
    yield f"    {', '.join(map(str, sizes))}, {{"
    for variant in manifest["variants"]:
        yield "    crosstune::Variant{{"
        for side in ("inputs", "outputs"):
            yield from map(_tensor, variant[side])
            yield "    }, {"
        for call, (symbol, tasks) in launches_of(manifest, variant):
            addresses = ", ".join(f"{{{region}, {at}}}" for region, at in call["addresses"])
            error = _string(call.get("index_error", ""))
            yield f"      {{{symbol}, {tasks}, {{{addresses}}}, {error}}},"
        yield "    }},"
    yield from ("  }};", "  return plan;", "}", "")


def _tensor(spec: Mapping[str, Any]) -> str:
    name, dtype = _string(spec["name"]), _string(spec["dtype"])
    fixed = ", ".join(map(str, stored(np.array(spec.get("fixed", ())), spec["dtype"]).tobytes()))
    return f"      {{{name}, {dtype}, {{{', '.join(map(str, spec['shape']))}}}, {{{fixed}}}}},"
