"""Fused attention for TensorRT: a plugin library, and the tools that put it into ONNX models.

Each name is imported on first use, so that `attention` needs none of the ONNX tooling. Only the
names in a module's `__all__` are public, here and in all the modules below.
"""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from trt_fmha_plugin import _aliases
from trt_fmha_plugin.errors import CheckError, FmhaError, InputError, UnavailableError

if TYPE_CHECKING:
    from trt_fmha_plugin.generation import Generator
    from trt_fmha_plugin.graph.unpadded import token_indices
    from trt_fmha_plugin.rewrite import rewrite
    from trt_fmha_plugin.runtime.attention import attention
    from trt_fmha_plugin.runtime.engine import build_engine
    from trt_fmha_plugin.runtime.gemm import batched_gemm
    from trt_fmha_plugin.runtime.kv_cache import kv_append
    from trt_fmha_plugin.runtime.library import library_path, register
    from trt_fmha_plugin.runtime.network import add_attention
    from trt_fmha_plugin.transforms.expand import expand
    from trt_fmha_plugin.verification import verify

__all__ = [
    "CheckError",
    "FmhaError",
    "Generator",
    "InputError",
    "UnavailableError",
    "add_attention",
    "attention",
    "batched_gemm",
    "build_engine",
    "expand",
    "kv_append",
    "library_path",
    "register",
    "rewrite",
    "token_indices",
    "verify",
]

_HOMES = {
    "Generator": "generation",
    "add_attention": "runtime.network",
    "attention": "runtime.attention",
    "batched_gemm": "runtime.gemm",
    "build_engine": "runtime.engine",
    "expand": "transforms.expand",
    "kv_append": "runtime.kv_cache",
    "library_path": "runtime.library",
    "register": "runtime.library",
    "rewrite": "rewrite",
    "token_indices": "graph.unpadded",
    "verify": "verification",
}


class _CallableRewrite(ModuleType):
    """The subpackage `rewrite`, which stands for its function of the same name when called."""

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.rewrite(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        return _aliases.moved_attribute(self.__name__, name)


class _Package(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in _HOMES:
            return _aliases.moved_attribute(__name__, name)
        home = importlib.import_module(f"{__name__}.{_HOMES[name]}")
        value = home if isinstance(home, _CallableRewrite) else getattr(home, name)
        # Or each `trt_fmha_plugin.attention(...)` would come here, which takes microseconds.
        vars(self)[name] = value
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing a subpackage binds it here, over any function of its name.
        if name == "rewrite" and type(value) is ModuleType:
            value.__class__ = _CallableRewrite
        super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *__all__})


sys.modules[__name__].__class__ = _Package
sys.meta_path.insert(0, _aliases.Finder())
