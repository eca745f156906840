"""Opens a model in ONNX Runtime so that its sums of bytes do not saturate.

On x86 without VNNI they do, where unsigned inputs meet signed weights. On request its optimiser
makes constant weights unsigned there. No two nodes may then share a signed weight or zero point.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from .without_telemetry import onnxruntime


def exact_session(model: Any, new_options: Callable[[], Any]) -> Any:
    """The rewrite leaves no kernel for operators whose inputs are signed too. Those are exact."""
    options, providers = new_options(), ["CPUExecutionProvider"]
    options.add_session_config_entry("session.x64quantprecision", "1")
    try:
        return onnxruntime.InferenceSession(model, options, providers)
    except Exception as error:  # Its exceptions have no common base.
        session = onnxruntime.InferenceSession(model, new_options(), providers)
        if "NOT_IMPLEMENTED" not in str(error):
            warnings.warn(
                "On this CPU, ONNX Runtime's sums of bytes may saturate in this model. If it was "
                "tuned by an earlier crosstune, tune it again.",
                stacklevel=1,
            )
        return session
