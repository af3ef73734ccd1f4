"""The seeded models. Each is a folder with `checkpoint/` (MXNet's files), `model.onnx` and `example.npz`."""

import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

import model_store
from benchmarks.peers import environments, twins
from benchmarks.peers.processes import INSIDE

INT8 = "resnet18-int8"
TOLERANCES = {INT8: 0.1}
"""Of the largest expected value."""
FP32_TOLERANCE = 1e-4


@dataclass
class Models:
    folder: Path
    scratch: Path

    @classmethod
    def from_mxnet(cls, cache: Path, scratch: Path) -> "Models":
        """Gluon's networks, with MXNet's own answers and its own ONNX export."""
        folder = cache / "models"
        if not (folder / "mobilenet/model.onnx").exists():
            python = environments.MXNET.prepare(cache) / "bin/python"
            subprocess.run([python, INSIDE / "gluon_models.py", folder], check=True)
        return cls(folder, scratch)

    @classmethod
    def without_mxnet(cls, scratch: Path) -> "Models":
        twins.write_mlp(scratch / "models/mlp")
        twins.write_resnet18(scratch / "models/resnet18")
        return cls(scratch / "models", scratch)

    def checkpoint(self, name: str) -> Path:
        return self._quantised if name == INT8 else self.folder / name / "checkpoint"

    def onnx(self, name: str) -> Path:
        return self.folder / name / "model.onnx"

    def exported(self, name: str) -> Path:
        """Emeritus's export of the checkpoint."""
        path = self.scratch / f"{name}.onnx"
        shape = [-1, *self.input(name).shape[1:]]
        inputs = [{"name": "data", "shape": shape}]
        model_store.load(self.checkpoint(name), cache_dir=self.scratch / "export", inputs=inputs).export(path)
        return path

    def example(self, name: str) -> Path:
        return self.folder / name.removesuffix("-int8") / "example.npz"

    def input(self, name: str) -> np.ndarray:
        return np.load(self.example(name))["x"]

    def check(self, name: str, answer: np.ndarray, who: str) -> None:
        expected = np.load(self.example(name))["y"].ravel()
        error = np.abs(answer.ravel() - expected).max() / np.abs(expected).max()
        if not error <= TOLERANCES.get(name, FP32_TOLERANCE):
            raise SystemExit(f"{who} answers {name} wrongly: its error is {error:.2g} of the largest value")

    @cached_property
    def _quantised(self) -> Path:
        folder, samples = self.scratch / INT8, self.scratch / "calibration.npy"
        np.save(samples, np.random.default_rng(1).standard_normal((16, 3, 224, 224), np.float32))
        command = ["quantize", self.checkpoint("resnet18"), "--calibration", samples, "--output", folder]
        subprocess.run([sys.executable, "-m", "service.cli", *command], check=True)
        return folder
