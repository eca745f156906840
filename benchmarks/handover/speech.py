"""Inputs for two speech synthesisers. Letters stand in for phonemes, which need another program."""

import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"
TUNED_ON = "a ship came into the harbour at noon."
TIMED_ON = (
    "good morning.",
    "the next train leaves in ten minutes.",
    "when the rain had stopped, we walked along the river to the old mill and had lunch there.",
)


def _settings(repository: str, name: str) -> dict:
    return json.loads(Path(hf_hub_download(repository, name)).read_text())


def piper_feed(text: str) -> dict:
    """With no noise in the durations, so that both runtimes have the same work."""
    codes = _settings(PIPER[0], f"{PIPER[1]}.json")["phoneme_id_map"]
    ids = [code for letter in f"^{text}" for code in (*codes[letter], *codes["_"])] + codes["$"]
    scales = np.float32([0.667, 1, 0])
    return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales}


def kokoro_feed(text: str) -> dict:
    """The voice is a seeded vector."""
    codes = _settings(KOKORO[0], "tokenizer.json")["model"]["vocab"]
    ids = [0, *(codes[letter] for letter in text if letter in codes), 0]
    style = 0.1 * np.random.default_rng(0).standard_normal((1, 256), "f")
    return {"input_ids": np.array([ids]), "style": style, "speed": np.float32([1])}
