"""Holds the library to outputs recorded in the original frameworks.

`python -m tests.cases [CORPUS] [-k TEXT] [--no-hints]` prints what fails, and what is not proven to batch.
"""

import argparse
import json
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import model_store
from model_store.tensors import DTYPES

CORPUS = Path(__file__).parent / "conformance"


@dataclass(frozen=True)
class Case:
    folder: Path
    spec: dict

    @property
    def name(self):
        return f"{self.spec['format']}-{self.folder.name}"

    def config(self, hints=True):
        config = {key: self.spec[key] for key in ("select", "outputs") if key in self.spec}
        if self.spec["kind"] == "stateful":
            config["stateful"] = True
        if hints and "inputs" in self.spec:
            config["inputs"] = self.spec["inputs"]
        return config

    def load(self, hints=True, **options):
        return model_store.load(self.folder / "model", **{"device": "cpu", **self.config(hints), **options})

    def passes(self):
        """The inputs by name and the recorded outputs, for each forward."""
        for path in sorted(self.folder.glob("io*.npz"), key=lambda path: int(path.stem[2:])):
            with np.load(path) as io:
                inputs = {
                    item["name"]: io[f"in{index}"].astype(DTYPES[item["datatype"]])
                    for index, item in enumerate(self.spec["inputs"])
                }
                yield inputs, [io[f"out{index}"] for index in range(sum(key.startswith("out") for key in io.files))]

    @property
    def can_batch(self):
        return self.spec.get("batchable") and all(item["shape"][:1] == [-1] for item in self.spec["inputs"])

    def batch_obstacle(self, model):
        return model.program_for(model.check(next(self.passes())[0])).signature.batch_obstacle

    def compare(self, got, want, rows=...):
        assert len(got) == len(want), f"{len(got)} outputs, expected {len(want)}"
        for (name, actual), whole in zip(got.items(), want, strict=True):
            assert actual.shape == whole[rows].shape, f"{name} is {actual.shape}, expected {whole[rows].shape}"
            allowed = self.spec["tolerance"] * np.abs(whole.astype(float)).max(initial=0) + 1e-7
            error = np.abs(actual.astype(float) - whole[rows].astype(float)).max(initial=0)
            assert error <= allowed, f"WRONG VALUES in {name}: off by {error:.3g}, allowed {allowed:.3g}"

    def check(self, hints=True, **options):
        """Returns the model, unless the case is a refusal."""
        if self.spec["kind"] == "refusal":
            return self._check_refusal(hints, options)
        model = self.load(hints, **options)
        if self.spec["kind"] == "stateful":
            sequence = model.sequence()
            for inputs, want in self.passes():
                self.compare(sequence.step(inputs), want)
            return model
        for inputs, want in self.passes():
            self.compare(model.predict(inputs), want)
            self._check_shape_query(model, inputs, want)
            if self.can_batch:
                for row in range(len(want[0])):
                    rows = slice(row, row + 1)
                    self.compare(model.predict({name: array[rows] for name, array in inputs.items()}), want, rows)
            elif model.program_for(model.check(inputs)).signature.batchable:
                self._check_joined(model, inputs, want)
        return model

    def _check_refusal(self, hints, options):
        try:
            self.load(hints, **options)
        except model_store.ModelError as error:
            message = str(error).replace(self.folder.name, "")
        else:
            raise AssertionError("loaded, but must be refused")
        for path in (self.folder / "model").iterdir():
            message = message.replace(path.name, "")
        assert any(word.lower() in message.lower() for word in self.spec["error_mentions"]), message

    def _check_shape_query(self, model, inputs, want):
        got = list(model.output_shapes({name: array.shape for name, array in inputs.items()}).values())
        expected = [array.shape for array in want]
        if self.spec.get("data_dependent"):
            expected = [
                tuple(-1 if ours == -1 else size for ours, size in zip(*shapes, strict=True))
                for shapes in zip(got, expected, strict=True)
            ]
        assert got == expected, f"shape query: {got}, expected {expected}"

    def _check_joined(self, model, inputs, want):
        """What we call batchable must be so, whatever the case says."""
        joined = model.predict({name: np.concatenate([array, array[::-1]]) for name, array in inputs.items()})
        self.compare(joined, [np.concatenate([array, array[::-1]]) for array in want])


def find_cases(corpus=CORPUS):
    return [Case(path.parent, json.loads(path.read_text())) for path in sorted(corpus.glob("*/*/case.json"))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="?", type=Path, default=CORPUS)
    parser.add_argument("-k", nargs="+", default=[""], help="only cases whose name contains one of these")
    parser.add_argument("--no-hints", action="store_true", help="declare no inputs")
    parser.add_argument("-v", action="store_true", help="print tracebacks")
    args = parser.parse_args()
    cases = [case for case in find_cases(args.corpus) if any(text in case.name for text in args.k)]
    failed, proven = 0, []
    with tempfile.TemporaryDirectory() as cache:
        for case in cases:
            try:
                model = case.check(not args.no_hints, cache_dir=cache)
            except Exception as error:
                failed += 1
                print(f"FAIL {case.name}: {type(error).__name__}: {str(error)[:400]}", flush=True)
                if args.v:
                    traceback.print_exc()
                continue
            if case.spec.get("batchable"):
                obstacle = case.batch_obstacle(model)
                proven.append(obstacle is None)
                if obstacle:
                    print(f"unproven {case.name}: {obstacle}")
    print(f"batchable cases proven: {sum(proven)} of {len(proven)}")
    print(f"{len(cases) - failed} passed, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    raise SystemExit(main())
