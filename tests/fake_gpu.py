"""Runs a test in a process whose CUDA driver is plugin/fake_driver.cpp.

Everything above the driver is real: cuda-bindings, the host, the plugin and the dispatcher.
"""

import ctypes
import functools
import json


@functools.cache
def driver():
    """The fake driver's controls. Only for functions that the `on_fake_gpu` fixture calls."""
    library = ctypes.CDLL("libcuda.so.1")
    library.fakeTakeCalls.restype = ctypes.c_char_p
    library.fakeCapture.argtypes = [ctypes.c_void_p]
    return library


def take_calls():
    """What the driver was asked since the last time."""
    return [json.loads(line) for line in driver().fakeTakeCalls().splitlines()]


def take_launches():
    return [call for call in take_calls() if call["call"] == "launch"]
