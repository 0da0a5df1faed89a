"""OpenVINO with NNCF, run by rivals.py with the Python of an environment that has both.

It quantizes an ONNX file on the pickled batches that it reads first, and then answers each further batch.
"""

import os
import pickle
import sys
from contextlib import suppress

replies = os.fdopen(os.dup(1), "wb", buffering=0)
os.dup2(2, 1)  # NNCF prints its progress
os.environ["CI"] = "true"  # which turns off both libraries' telemetry


def serve(source, target, threads):
    import nncf
    import openvino

    calibration = nncf.Dataset(pickle.load(sys.stdin.buffer))
    model = nncf.quantize(openvino.convert_model(source), calibration, model_type=nncf.ModelType.TRANSFORMER)
    openvino.save_model(model, target)
    options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": int(threads)}
    request = openvino.Core().compile_model(target, "CPU", options).create_infer_request()
    pickle.dump(None, replies)
    with suppress(EOFError):
        while True:
            pickle.dump(request.infer(pickle.load(sys.stdin.buffer))[0].tolist(), replies)


serve(*sys.argv[1:])
