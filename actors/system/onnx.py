"""Imports ONNX Runtime, which by default stores a device id and reports its use to Microsoft."""

import os
from typing import Any


def private_runtime() -> Any:
    """Call it before any library that imports the runtime, which reads the variable only once."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # Some builds for Windows ignore the variable.
    return onnxruntime
