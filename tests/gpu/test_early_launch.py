"""Under programmatic dependent launch a kernel starts while the one before it still writes."""

import pytest

from .harness import capture, needs_hopper
from .problems import Problem, arrange, cases, mixed

triton = pytest.importorskip("triton")
tl = triton.language

STEP = Problem(batch=3, queries=1, keys=1040, heads=4, kv_heads=2, page_size=16)


@triton.jit
def _copy_late(source, target, count):
    index = tl.inline_asm_elementwise(
        "griddepcontrol.launch_dependents; nanosleep.u32 500000; mov.u32 $0, $1;",
        "=r,r",
        [tl.arange(0, 128)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )
    tl.store(target + index, tl.load(source + index, index < count), index < count)


@needs_hopper
@pytest.mark.parametrize("path", ["via_decode-f16", "via_gen-f16"])
@cases(
    few=STEP.but(kv_lengths=(1040, 3, 517)),
    a_lane_each=STEP.but(batch=32, kv_lengths=tuple(range(1040, 16, -32))),
    many=STEP.but(batch=40, kv_lengths=tuple(range(1040, 0, -26))),
    packed=mixed((1, 3, 0, 1), (700, 1000, 5, 90), 16),
)
def test_lengths_that_arrive_late(open_route, path, problem):
    route = open_route(path, None, "5,1" if "decode" in path else None)
    run = route.check(problem)
    _, inputs = arrange(run.problem, run.tensors, route.form)
    for name in sorted({"kv_lengths", "q_offsets"} & set(inputs)):
        right, target = inputs[name].cuda(), run.inputs[name].view()

        def step(right=right, target=target):
            target.copy_(right // 2)
            _copy_late[(1,)](right, target, len(right))
            run.launch()

        step()
        run.poison_outputs()
        graph, _ = capture(step)
        graph.replay()
        run.check()
