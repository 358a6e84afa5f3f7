"""Streams, CUDA graphs and state that outlives a call."""

import concurrent.futures

from .device import torch, wait
from .problems import Problem, cases, ragged

BUSY = Problem(batch=12, heads=12, queries=260, causal=True, kv_lengths=tuple(range(0, 264, 22)))


@cases(plain=Problem(), busy=BUSY, ragged=ragged((70, 0, 200), after=20))
def test_graph_replays_with_new_data(route, problem):
    def changed(seed):
        own = problem.but(seed=seed)
        if problem.kv_lengths:
            own = own.but(kv_lengths=problem.kv_lengths[seed:] + problem.kv_lengths[:seed])
        if problem.q_offsets:
            own = own.but(q_offsets=(seed, 64 * seed, 200, 290 - seed))
        return own

    route.check(problem).check_replays(map(changed, (1, 2, 3)))


def test_same_bits_on_repeat(route):
    route.check(Problem(queries=700, size=128, causal=True, output_lse=True)).repeat(times=10)


def test_inputs_are_left_alone(route):
    problem = Problem(kv_lengths=(150, 9), key_mask="holes", mask="tiles", bias="st")
    run, untouched = route.check(problem), route.prepare(problem)
    for name, buffer in run.inputs.items():
        (after, overruns), (before, _) = buffer.read(), untouched.inputs[name].read()
        assert not overruns, name
        assert torch.equal(after.view(torch.uint8), before.view(torch.uint8)), name


def test_new_addresses_with_the_same_shapes(route):
    first = route.check(Problem())
    route.check(Problem(seed=1), context=first.context)
    first.repeat(times=1)


def test_two_contexts_on_two_streams(route):
    """Launch parameters or scratch shared through the layer would mix up the two lengths."""
    long = route.check(Problem(queries=512, batch=4, heads=12, causal=True), dynamic=True)
    short = route.check(long.problem.but(queries=16), context=route.create_context(long.layer))
    serial = [long.out, short.out]

    def hammer(run):
        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream):
            run.poison_outputs()
            for _ in range(500):
                run.launch()
            wait(stream)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(hammer, (long, short)))
    for run, expected in zip((long, short), serial, strict=True):
        run.check()
        assert torch.equal(run.out, expected)
