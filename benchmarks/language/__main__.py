"""Tunes language models, and times them in alternation with llama.cpp and ONNX Runtime GenAI.

Cases that the results already hold for this CPU are skipped unless they are named.
"""

import statistics
import time
from pathlib import Path

import numpy as np

import crosstune
from benchmarks import latency, results
from benchmarks.cases import Case
from benchmarks.language import models, publish
from benchmarks.language.peers import CONTEXT, THREADS, GenAi, LlamaCpp
from crosstune.check.language.divergence import divergences
from crosstune.commands.info import info
from crosstune.compiler.toolchain import probe_library
from crosstune.measure.compare import Comparison, time_call
from crosstune.measure.host import host_device
from crosstune.measure.probes import Probes

CASES = {"smol-int4": "Q4_0", "smol-int8": "Q8_0", "billion-int4": "Q4_0"}
PROMPT, STEPS, LATE = 256, 64, 1900
_TEXTS = [Path("/usr/share/games/fortunes", x) for x in ("literature", "science", "people", "law")]
_PAUSE_S = 0.2  # Until the last one's threads have stopped spinning.


def _timed(sequences: dict, tokens: np.ndarray, rounds: int, is_late: bool) -> dict:
    """Seconds for each token, by measure, by runtime and by round."""
    found = {
        x: {name: [] for name in sequences} for x in ("prompt", "decoding", "late")[: 2 + is_late]
    }

    def steps(sequence, start: int) -> float:
        own = tokens[start : start + STEPS]
        return time_call(lambda: [sequence.extend(token) for token in own]) / STEPS

    def in_alternation():
        for done in range(rounds + 1):  # The first round warms up, and is dropped.
            for name in list(sequences)[:: -1 if done % 2 else 1]:
                time.sleep(_PAUSE_S)
                yield name, sequences[name]

    for name, sequence in in_alternation():
        sequence.rewind(0)
        found["prompt"][name].append(
            time_call(lambda x=sequence: x.extend(tokens[:PROMPT])) / PROMPT
        )
        found["decoding"][name].append(steps(sequence, PROMPT))
    for sequence in sequences.values() if is_late else ():
        sequence.extend(tokens[PROMPT + STEPS : LATE + 1])
    for name, sequence in in_alternation() if is_late else ():
        sequence.rewind(LATE)
        found["late"][name].append(steps(sequence, LATE))
    return {
        x: Comparison({name: own[1:] for name, own in each.items()}) for x, each in found.items()
    }


def _divergences(folder: Path, sequences: dict) -> dict:
    """From PyTorch's float32, on text that tuning never sees."""
    import tokenizers
    import torch
    import transformers

    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    found = {name: [] for name in sequences}
    for path in _TEXTS:
        tokens = tokenizer.encode(" ".join(path.read_text().replace("\n%", "").split())).ids[:512]
        with torch.no_grad():
            expected = model(torch.tensor([tokens])).logits[0, PROMPT:].numpy()
        for name, sequence in sequences.items():
            sequence.rewind(0)
            sequence.extend(tokens[:PROMPT])
            logits = np.array([sequence.extend(token) for token in tokens[PROMPT:]])
            found[name] += divergences(logits, expected).tolist()
    return {name: statistics.mean(own) for name, own in found.items()}


def _memory_bytes_per_s() -> float:
    device = host_device(None, THREADS)
    return device.threads * Probes(device, probe_library(device)).speeds().memory_bytes_per_s


def measure(name: str, budget: str) -> dict:
    (size, precision), artifact = name.split("-"), results.WORK / f"{name}.ct"
    is_smol = size == "smol"
    folder = models.smol_folder() if is_smol else models.billion_folder()
    spec, options = f"hf:{models.SMOL}" if is_smol else str(folder), ["--precision", precision]
    options += [] if is_smol else ["--max-error=0.5"]  # So that all is in 4 bits, as for the peer.
    row = latency.tune(Case("", spec), spec, artifact, budget, *options, f"--context={CONTEXT}")
    gguf, about = models.gguf_file(folder, size, CASES[name]), info(artifact)
    sequences = {
        "crosstune": crosstune.load(artifact).sequence(),
        "llama.cpp": LlamaCpp(gguf, flash=True),
        "llama.cpp without flash attention": LlamaCpp(gguf, flash=False),
    }
    if is_smol:
        sequences["GenAI"] = GenAi(models.genai_folder(folder, precision))
    tokens, peaks = np.random.default_rng(0).integers(100, 40_000, CONTEXT), [_memory_bytes_per_s()]
    for label, timed in _timed(sequences, tokens, 9 if is_smol else 3, is_smol).items():
        peer = min(list(sequences)[1:], key=lambda x, own=timed: own.speedup("crosstune", x))
        rates = {side: 1 / timed.latency_s(side) for side in sequences}
        row[label] = {
            "tokens_per_s": rates,
            "peer": peer,
            "speedup": timed.speedup("crosstune", peer),
        }
    row["memory_bytes_per_s"] = max(*peaks, _memory_bytes_per_s())
    row["weight_bytes"] = {"crosstune": about.weight_bytes, "llama.cpp": models.gguf_bytes(gguf)}
    if is_smol:
        row["divergence"] = _divergences(folder, {x: sequences[x] for x in row["weight_bytes"]})
    return row


def main() -> None:
    results.measure_as_asked(__doc__, "language.json", CASES, measure, "5m")
    publish.PAGE.write_text(publish.page_text())


if __name__ == "__main__":
    main()
