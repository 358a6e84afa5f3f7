"""Guarded device memory, and waiting that survives a hung kernel. Skips importers without a GPU."""

import os
import time

import pytest

torch = pytest.importorskip("torch", reason="the GPU tests need torch")
if not torch.cuda.is_available():
    pytest.skip("torch finds no CUDA GPU", allow_module_level=True)

# Under compute-sanitizer each tensor is an allocation of its own, and bands would hide overruns.
SANITIZED = "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ
POISON = 0xFF  # NaN in every floating-point type
_BAND_BYTES = 0 if SANITIZED else 1 << 14
_HANG_SECONDS = 40 if SANITIZED else 6

_hung = False


class Buffer:
    """A tensor on the GPU between two poisoned bands."""

    def __init__(self, tensor):
        self.dtype, self.shape = tensor.dtype, tuple(tensor.shape)
        self._body = slice(_BAND_BYTES, _BAND_BYTES + tensor.nbytes)
        self._memory = self._banded(tensor).cuda()
        self.pointer = self._memory.data_ptr() + _BAND_BYTES

    def view(self):
        return self._memory[self._body].view(self.dtype).view(self.shape)

    def write(self, tensor):
        self._memory.copy_(self._banded(tensor))

    def read(self):
        """The tensor, and the offsets from its start of any changed bytes in the bands."""
        memory = self._memory.cpu()
        tensor = memory[self._body].clone().view(self.dtype).view(self.shape)
        memory[self._body] = POISON
        return tensor, ((memory != POISON).nonzero()[:, 0] - _BAND_BYTES).tolist()

    def _banded(self, tensor):
        memory = torch.full((tensor.nbytes + 2 * _BAND_BYTES,), POISON, dtype=torch.uint8)
        if tensor.numel():
            memory[self._body].view(self.dtype).view(self.shape).copy_(tensor)
        return memory


def poisoned(shape, dtype):
    """NaN, or a low integer that is not zero as FP4 either."""
    value = float("nan") if dtype.is_floating_point else torch.iinfo(dtype).min + 7
    return torch.full(tuple(shape), value, dtype=dtype)


def wait(stream=None):
    """Waits for the stream. Raises RuntimeError after a fault or a hang."""
    global _hung
    stream = stream or torch.cuda.current_stream()
    deadline = time.monotonic() + _HANG_SECONDS
    while not stream.query():
        if time.monotonic() > deadline:
            _hung = True
            raise RuntimeError(f"the kernel hangs: still running after {_HANG_SECONDS} s")
        time.sleep(1e-4)


def is_lost():
    """Whether a fault or a hang has spoilt this process's CUDA context."""
    try:
        if not _hung and torch.cuda.is_initialized():
            wait()
    except RuntimeError:
        return True
    return _hung
