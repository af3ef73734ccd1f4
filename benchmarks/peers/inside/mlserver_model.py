"""An MLServer runtime that calls onnxruntime."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import onnxruntime
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class Model(MLModel):
    async def load(self):
        parameters = self.settings.parameters
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(parameters.uri, options)
        workers = parameters.extra["workers"]
        self.pool = ThreadPoolExecutor(workers) if workers else None
        return True

    async def predict(self, payload):
        feed = {"data": NumpyCodec.decode_input(payload.inputs[0])}
        if self.pool is None:
            outputs = self.session.run(None, feed)
        else:
            outputs = await asyncio.get_running_loop().run_in_executor(self.pool, self.session.run, None, feed)
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("output", outputs[0])])
