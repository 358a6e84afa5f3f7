"""Lets CPU tensors take the GPU's route, in a function that the `on_fake_gpu` fixture calls."""

import contextlib
import ctypes
import json
import math
from unittest import mock

import torch

from trt_fmha_plugin.runtime import _frameworks, cuda, host


@contextlib.contextmanager
def cpu_tensors_on_the_gpu(stream=0, device=0):
    on_device = cuda.on_device
    with (
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch.object(_frameworks, "current_stream", lambda *_: stream),
        mock.patch.object(cuda, "on_device", lambda _: on_device(device)),
    ):
        yield


def tensor_at(address, desc):
    dtype = getattr(torch, desc.dtype)
    if not (size := math.prod(desc.shape) * dtype.itemsize):
        return torch.empty(desc.shape, dtype=dtype)
    memory = (ctypes.c_char * size).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).view(desc.shape)


@contextlib.contextmanager
def computing_launches():
    """The plugin launches on the fake driver, and then the node's expansion stands in for the
    kernel, at the addresses that the plugin was given. Yields each launch's input addresses."""
    from trt_fmha_plugin.torch import _eager

    enqueue, launches = host.Context.enqueue, []

    def computed(context, shapes, inputs, outputs, *others):
        enqueue(context, shapes, inputs, outputs, *others)
        launches.append(list(inputs))
        layer = context.layer
        fields = layer.serialized_fields()
        op_type = "FmhaAttention" if "inputs" in fields else "FmhaPackMask"
        descs = [host.TensorDesc(x.dtype, s) for x, s in zip(layer.inputs, shapes, strict=True)]
        given = list(map(tensor_at, inputs, descs))
        results = list(map(tensor_at, outputs, layer.output_descs(shapes)))
        with mock.patch.object(torch.Tensor, "is_cuda", False):
            _eager._run(op_type, json.dumps(fields), given, results)

    with cpu_tensors_on_the_gpu(), mock.patch.object(host.Context, "enqueue", computed):
        yield launches
