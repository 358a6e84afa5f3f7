"""Parses a model with TensorRT-RTX's ONNX parser, and prints what its logger receives.

RTX has no plugin layers and ends the process once a plugin is made, so this is run as a child.
"""

import os
import sys

import tensorrt_rtx as trt


class Logger(trt.ILogger):
    def log(self, severity, message):
        print(f"{severity.name}: {message}", flush=True)
        if "created with" in message:
            os._exit(0)


if __name__ == "__main__":
    library, model = sys.argv[1:]
    logger = Logger()
    builder = trt.Builder(logger)
    assert trt.get_plugin_registry().load_library(library) is not None
    network = builder.create_network(0)
    assert not trt.OnnxParser(network, logger).parse_from_file(model)
