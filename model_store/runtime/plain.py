"""An ONNX file run as anyone else would run it: with none of our settings."""

from collections.abc import Mapping
from pathlib import Path

from model_store.errors import ModelError
from model_store.runtime.engine import CPU, FAILURES, ort
from model_store.tensors import Array


def run_file(path: Path, arrays: Mapping[str, Array]) -> dict[str, Array]:
    options = ort.SessionOptions()
    options.log_severity_level = 4  # Every failure is raised too.
    try:
        session = ort.InferenceSession(path, options, providers=[CPU])
        return dict(zip((output.name for output in session.get_outputs()), session.run(None, arrays), strict=True))
    except FAILURES as error:
        raise ModelError(f"onnxruntime cannot run the exported file: {error}") from None
