import io
import tomllib

import numpy as np
import pytest

import model_store
from model_store.inspection.sizes import find_fit
from model_store.inspection.starter import starter_toml
from tests.formats.mxnet.writer import Net


@pytest.mark.parametrize(("brightest", "scale"), [(1, 1 / 255), (255, 1)])
def test_starter_follows_the_reference_beside_the_model(brightest, scale, rng):
    net = Net()
    files = net.files(net.op("mean", net.input("data"), axis=(2, 3)))
    x = rng.random((2, 3, 20, 30), np.float32) * brightest
    np.savez(saved := io.BytesIO(), in0=x, out0=x.mean((2, 3)))
    files["reference.npz"] = saved.getvalue()

    toml = starter_toml(model_store.load(files))

    assert tomllib.loads(toml)["inputs"][0]["image"]["scale"] == scale
    assert model_store.load(files | {"model.toml": toml.encode()}).inputs[0].shape == (-1, 3, 20, 30)


@pytest.mark.parametrize(("stride", "sizes"), [(1, (2, 2)), (7, (8, 14)), (200, (201, 400))])
def test_sizes_that_fit(stride, sizes):
    net = Net()
    pooled = net.op("Pooling", net.input("data"), kernel=(1, 1), stride=(stride, stride), pool_type="max")
    files = net.files(net.op("FullyConnected", pooled, np.ones((5, 4), np.float32), num_hidden=5, no_bias=True))

    assert find_fit(model_store.load(files, inputs=[{"shape": [-1, 1, -1, -1]}])).sizes == sizes
