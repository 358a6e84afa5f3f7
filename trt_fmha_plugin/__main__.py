"""``python -m trt_fmha_plugin`` is ``trt-fmha``."""

from trt_fmha_plugin.cli import main

main()
