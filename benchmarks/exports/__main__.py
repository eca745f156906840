"""Tunes each model's export from an empty store, and times it beside ONNX Runtime."""

import argparse
from functools import partial

import crosstune
from benchmarks import latency, results
from benchmarks.cases import Case
from benchmarks.exports import growth, publish
from benchmarks.exports.models import MODELS, exported
from benchmarks.outputs import first_mismatch
from crosstune.check import reference
from crosstune.check.inputs import sample_inputs
from crosstune.frontend.source import open_model
from crosstune.measure.compare import compare

# One exporter's file is searched. The other's shows that it is taken as well.
_OPTIONS = {"dynamo": ("30s",), "torchscript": ("5m", "--trials", "0")}
_ROUNDS = 11


def measure(name: str) -> dict:
    found, artifact = {}, results.WORK / "export.ct"
    for exporter, path in exported(name, results.WORK).items():
        case, source = Case("exports", str(path)), open_model(path)
        run = latency.tune(case, case.model, artifact, *_OPTIONS[exporter])
        inputs = sample_inputs(source, seed=1)  # Not those that `tune` checked with.
        ours = partial(crosstune.load(artifact).run, None, inputs)
        theirs = reference.onnxruntime_call(source, inputs, case.threads)
        if mismatch := first_mismatch(source.output_names, ours(), theirs()):
            raise SystemExit(f"{path}: {mismatch}")
        timed = compare({"ours": ours, "theirs": theirs}, _ROUNDS)
        times = {"latency_s": timed.latency_s("ours"), "peer_s": timed.latency_s("theirs")}
        found[exporter] = run | times | {"speedup": timed.speedup("ours", "theirs")}
    return found


def main() -> None:
    known = [*MODELS, "growth"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(known)}")
    parts = parser.parse_args().parts
    for name in results.to_run(publish.RESULTS, parts, known if parts else MODELS):
        if name == "growth":
            results.update(publish.GROWTH, name, {"rows": growth.measure(results.WORK)})
        else:
            results.update(publish.RESULTS, name, measure(name))
        print(f"{name}: done", flush=True)
    publish.PAGE.write_text(publish.page_text())


if __name__ == "__main__":
    main()
