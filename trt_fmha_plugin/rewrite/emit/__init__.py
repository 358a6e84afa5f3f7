"""Private. Writes the plugin node of a matched block, and the nodes that feed it."""

import functools

from trt_fmha_plugin._aliases import moved_attribute

__getattr__ = functools.partial(moved_attribute, __name__)
