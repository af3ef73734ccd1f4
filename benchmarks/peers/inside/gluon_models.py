"""Run by MXNet's Python: writes each seeded model as a checkpoint, as MXNet's own ONNX export, and with its answer."""

import sys
from pathlib import Path

import mxnet as mx
import numpy as np
import onnx
from mxnet.gluon import nn
from mxnet.gluon.model_zoo import vision


def mlp():
    net = nn.HybridSequential()
    net.add(nn.Dense(128, activation="relu"), nn.Dense(10))
    return net


def write(folder, net, shape):
    mx.random.seed(0)
    random = np.random.RandomState(0)
    x = random.standard_normal(shape).astype(np.float32)
    net.initialize(mx.init.Xavier(factor_type="in", magnitude=4))
    net.hybridize()
    net(mx.nd.array(x))
    for name, parameter in net.collect_params().items():
        if name.endswith(("gamma", "running_var")):
            parameter.set_data(random.uniform(0.8, 1.2, parameter.shape))
        elif name.endswith(("beta", "running_mean", "bias")):
            parameter.set_data(random.uniform(-0.1, 0.1, parameter.shape))
    (folder / "checkpoint").mkdir(parents=True, exist_ok=True)
    net.export(str(folder / "checkpoint/net"))
    np.savez(folder / "example.npz", x=x, y=net(mx.nd.array(x)).asnumpy())

    path = str(folder / "model.onnx")
    files = str(folder / "checkpoint/net-symbol.json"), str(folder / "checkpoint/net-0000.params")
    mx.onnx.export_model(*files, [shape], np.float32, path, dynamic=True, dynamic_input_shapes=[(None, *shape[1:])])
    model = onnx.load(path)
    # onnxruntime does not fold weights that are also inputs.
    for weight in [value for value in model.graph.input if value.name != "data"]:
        model.graph.input.remove(weight)
    onnx.save(model, path)


models = Path(sys.argv[1])
write(models / "mlp", mlp(), (1, 64))
write(models / "resnet18", vision.resnet18_v1(), (1, 3, 224, 224))
write(models / "mobilenet", vision.mobilenet_v2_1_0(), (1, 3, 224, 224))
