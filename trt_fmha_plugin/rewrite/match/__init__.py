"""Private. Finds the attention block around a Softmax."""

import functools

from trt_fmha_plugin._aliases import moved_attribute

__getattr__ = functools.partial(moved_attribute, __name__)
