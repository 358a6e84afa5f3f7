"""The dispatcher's choices beside the times recorded on an H100, and the fit. No GPU."""

import functools
import statistics

import pytest

from scripts.cost_model import timings
from scripts.cost_model.model import FITTED, Model, read_constants, with_constants
from scripts.cost_model.shapes import benchmark_rows, node_of
from scripts.cost_model.timings import BENCHMARK, NEAR, SM, Candidate, Timing

recorded = functools.cache(timings.read)


def slowdowns(group):
    """Of the built library's choice. It is infinite for a kernel that has not been timed."""
    return {
        timing.row: timing.slowdown(Candidate.of(node_of(timing.row).plans(SM)[0]))
        for timing in recorded()
        if timing.group == group
    }


@pytest.mark.parametrize("group", ["context", "decode", "mla", "gemm", "packed"])
def test_nine_choices_in_ten_are_near_the_fastest(group):
    own = slowdowns(group).values()
    assert len(own) >= 50
    assert statistics.mean(slowdown <= NEAR for slowdown in own) >= 0.9


def test_every_choice_in_the_benchmark_is_near_the_fastest():
    own = slowdowns(BENCHMARK)
    assert own
    assert not {row.name: own[row] for row in benchmark_rows() if own.get(row, 1) > NEAR}


def test_timings_are_read_as_written(tmp_path):
    wanted, path = recorded()[::25], tmp_path / "timings.jsonl"
    kernels = [candidate.kernel for timing in wanted for candidate in timing.microseconds]
    with path.open("w") as file:
        writer = timings.Writer(file, "a GPU", kernels)
        for timing in wanted:
            writer.write(timing)
    assert timings.read(path) == wanted


def test_constants_are_written_as_read():
    header = FITTED.read_text()
    constants = read_constants(header)
    assert len(constants) == header.count("constexpr")
    assert with_constants(header, constants) == header
    change = {"gemm::kLaunchMicroseconds": 123.5}
    assert read_constants(with_constants(header, change)) == constants | change


@pytest.fixture(scope="module")
def compiled(compiler, tmp_path_factory):
    return Model(tmp_path_factory.mktemp("model"), optimise=False)


@pytest.fixture
def model(compiled):
    compiled.set(compiled.checked_in)
    return compiled


def test_the_fitted_model_is_the_library(model):
    for timing in recorded()[::7]:
        node = node_of(timing.row)
        problem = model.add(node)
        estimates = dict(zip(problem.candidates, model.estimates(problem), strict=True))
        plans = node.plans(SM)
        assert min(estimates.values()) == pytest.approx(plans[0].microseconds, rel=1e-5)
        for plan in plans:
            assert estimates[Candidate.of(plan)] == pytest.approx(plan.microseconds, rel=1e-5)


def test_the_fit_finds_the_constants_behind_timings(model):
    pytest.importorskip("scipy")
    from scripts.cost_model.fit import Sample, fit

    truth = {"bert::kMmaClocks": 9.0, "gen::kLaunchClocks": 4000, "gemm::kEndsMicroseconds": 0.6}
    model.set(truth)
    samples = []
    for timing in [own for own in recorded() if own.group in ("context", "gemm")][:60]:
        problem = model.add(node_of(timing.row))
        times = dict(zip(problem.candidates, model.estimates(problem), strict=True))
        samples.append(Sample(model, Timing(timing.row, times)))
    start = {name: model.checked_in[name] for name in truth}
    assert fit(model, samples, start) == pytest.approx(truth, rel=0.1)
