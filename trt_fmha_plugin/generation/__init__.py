"""Generates text with a model that `rewrite --cache paged` wrote. It is a loop, not a server."""

from trt_fmha_plugin.generation.generator import Generator, Request, Token

__all__ = ["Generator", "Request", "Token"]
