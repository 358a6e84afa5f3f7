"""Private. Turns what a block does to its scores into masks and biases."""

import functools

from trt_fmha_plugin._aliases import moved_attribute

__getattr__ = functools.partial(moved_attribute, __name__)
