"""The time that enqueue takes on the CPU, without Python's share."""

import ctypes
import subprocess

import pytest

from trt_fmha_plugin.ops.operators import ATTENTION, AttentionSpec
from trt_fmha_plugin.runtime import cuda, host

from .device import torch
from .harness import Call

LIMIT_MICROSECONDS = 5
LOOP = b"""
#include <chrono>
using Function = long(void*, void*, void*, void*, void*);
extern "C" double microseconds(Function* function, void** a, int calls) {
  const auto start = std::chrono::steady_clock::now();
  for (int n = 0; n < calls; ++n) {
    if (static_cast<int>(function(a[0], a[1], a[2], a[3], a[4])) != 0) return -1;
  }
  const auto time = std::chrono::steady_clock::now() - start;
  return std::chrono::duration<double, std::micro>(time).count() / calls;
}
"""
EMPTY_KERNEL = b".version 7.0\n.target sm_75\n.address_size 64\n.entry empty() { ret; }\n\0"


@pytest.fixture(scope="module")
def time_calls(compiler, tmp_path_factory):
    """The best of many bursts, each too short to fill the stream's queue."""
    path = tmp_path_factory.mktemp("loop") / "loop.so"
    subprocess.run([compiler, "-shared", "-fPIC", "-o", path, "-xc++", "-"], input=LOOP, check=True)
    loop = ctypes.CDLL(str(path)).microseconds
    loop.restype = ctypes.c_double

    def best(function, *arguments):
        times = []
        for _ in range(50):
            torch.cuda.synchronize()
            times.append(loop(function, (ctypes.c_void_p * 5)(*arguments), 100))
        assert min(times) > 0
        return min(times)

    return best


def _bare_launch(time_calls, stream):
    kernel = cuda.call("cuModuleGetFunction", cuda.call("cuModuleLoadData", EMPTY_KERNEL), b"empty")
    config = cuda.driver().CUlaunchConfig()
    config.gridDimX = config.gridDimY = config.gridDimZ = 1
    config.blockDimX = config.blockDimY = config.blockDimZ = 1
    config.hStream = stream
    return time_calls(ctypes.CDLL("libcuda.so.1").cuLaunchKernelEx, config.getPtr(), int(kernel))


@pytest.mark.parametrize("family", ["bert", "gen", "decode"])
def test_enqueue_is_quick(open_route, time_calls, family):
    queries = 1 if family == "decode" else 128
    inputs = {
        name: torch.zeros(2, tokens, 4, 128).half()
        for name, tokens in zip("qkv", (queries, 512, 512), strict=True)
    }
    spec = AttentionSpec(num_heads=4, num_kv_heads=4, head_size=128, v_head_size=128, scale=1.0)
    with open_route(f"via_{family}-f16").environment():
        call = Call(ATTENTION, spec.to_attributes(), inputs)
    call.launch()
    context, stream = call.context, torch.cuda.Stream()
    workspace = torch.empty(call.layer.workspace_bytes, dtype=torch.uint8, device="cuda")
    ours = time_calls(
        host._host().trtHostEnqueue,
        context._handle,
        ctypes.addressof(context._inputs),
        ctypes.addressof(context._outputs),
        workspace.data_ptr(),
        stream.cuda_stream,
    )
    bare = _bare_launch(time_calls, stream.cuda_stream)
    print(f"{family}: enqueue takes {ours:.2f} us, and an empty launch {bare:.2f} us")
    # A slow CPU is not the plugin's fault.
    assert ours < max(LIMIT_MICROSECONDS, 1.5 * bare)
