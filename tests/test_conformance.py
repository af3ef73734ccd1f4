import numpy as np
import onnxruntime
import pytest

from tests.cases import find_cases

CASES = find_cases()
NETWORKS = [case for case in CASES if case.spec["kind"] == "network"]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


@each(CASES)
def test_gives_the_original_frameworks_numbers_or_refuses(case):
    case.check()


@each(NETWORKS)
def test_network_runs_with_no_declared_inputs(case):
    case.check(hints=False)


@each(NETWORKS)
def test_export_runs_in_plain_onnxruntime(case, tmp_path):
    inputs, want = next(case.passes())
    model = case.load()
    if model.program is None:
        model = case.load(inputs=[item | {"shape": inputs[item["name"]].shape} for item in case.spec["inputs"]])

    model.export(tmp_path / "model.onnx")

    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    case.compare(dict(enumerate(session.run(None, inputs))), want)


def test_nearly_every_batchable_case_is_proven_so():
    proven = {}
    for case in filter(lambda case: case.spec.get("batchable"), CASES):
        model = case.load()
        proven[case.name] = model.program_for(model.check(next(case.passes())[0])).signature.batchable

    assert np.mean(list(proven.values())) >= 0.95, [name for name in proven if not proven[name]]
