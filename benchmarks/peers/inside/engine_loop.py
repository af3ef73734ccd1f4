"""Forwards with no server. Prints its answer; then, for each number of seconds read, the time of every forward."""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

engine, path, example, threads, loops = sys.argv[1:]
os.environ["OMP_NUM_THREADS"] = threads

import numpy as np  # noqa: E402

x = np.load(example)["x"]


def onnxruntime_forward():
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(threads)
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, {"data": x})[0]


def mxnet_forward():
    import mxnet as mx

    symbol, weights, statistics = mx.model.load_checkpoint(path, 0)
    executor = symbol.simple_bind(mx.cpu(), grad_req="null", data=x.shape)
    executor.copy_params_from(weights, statistics)
    return lambda: executor.forward(data=x)[0].asnumpy()


def loop(seconds):
    times, last = [], time.perf_counter()
    ends = last + seconds
    while last < ends:
        forward()
        now = time.perf_counter()
        times.append(now - last)
        last = now
    return times


forward = {"onnxruntime": onnxruntime_forward, "mxnet": mxnet_forward}[engine]()
print(json.dumps(forward().tolist()), flush=True)
with ThreadPoolExecutor(int(loops)) as pool:
    for line in sys.stdin:
        print(json.dumps(list(pool.map(loop, [float(line)] * int(loops)))), flush=True)
