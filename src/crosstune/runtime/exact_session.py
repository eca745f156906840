"""Opens a model in ONNX Runtime so that its sums of bytes do not saturate.

On x86 without VNNI they do, where unsigned inputs meet signed weights. On request its optimiser
makes constant weights unsigned there. `frontend/exact_sums.py` has dealt with all other weights.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..affinity import undo_openmp_pinning
from ..errors import ArtifactError
from . import cpu
from .without_telemetry import onnxruntime

_UNSIGNED_WEIGHTS = "session.x64quantprecision"
_NO_FUSION = "session.disable_quant_qdq"  # Products between dequantisations then run in floats.


def exact_session(model: Any, new_options: Callable[[], Any]) -> Any:
    """Takes the fastest settings that ONNX Runtime accepts for the model and that are exact."""
    undo_openmp_pinning()

    def session_with(*settings: str) -> Any:
        options = new_options()
        for name in settings:
            options.add_session_config_entry(name, "1")
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])

    for settings in ([_UNSIGNED_WEIGHTS], [_UNSIGNED_WEIGHTS, _NO_FUSION]):
        try:
            return session_with(*settings)
        except Exception as error:  # Its exceptions have no common base.
            reason = str(error)
    session = session_with(_NO_FUSION)
    # Unsigned weights leave no kernel for an operator whose inputs are signed, which is exact.
    if "NOT_IMPLEMENTED" not in reason and cpu.byte_sums_saturate():
        raise ArtifactError(
            "ONNX Runtime cannot keep its sums of bytes exact on this CPU, which lacks VNNI. Tune "
            "it again"
        )
    return session
