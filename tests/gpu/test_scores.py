"""What changes the scores, and scores that strain a softmax."""

import itertools
import math

import pytest

from .device import torch
from .problems import Problem, cases

BROADCASTS = ["".join(axes) for n in range(5) for axes in itertools.combinations("bhst", n)]
LOWEST = torch.finfo(torch.float32).min
CROSS = Problem(queries=140, keys=333, heads=4, kv_heads=2, batch=1)
FEATURES = {
    "causal": {"causal": True},
    "window": {"window_left": 90, "window_right": 20},
    "chunks": {"chunk_size": 150},
    "lengths": {"kv_lengths": (270,)},
    "key_mask": {"key_mask": "holes"},
    "mask": {"mask": "tiles"},
    "bias": {"bias": "hst"},
    "softcap": {"softcap": 5.0},
    "alibi": {"alibi": True},
    "sinks": {"sinks": True},
    "lse": {"output_lse": True},
}


@pytest.mark.parametrize("axes", BROADCASTS, ids=lambda axes: axes or "scalar")
@pytest.mark.parametrize("wide", [False, True], ids=["bias16", "bias32"])
def test_bias_broadcast(route, axes, wide):
    for keys in (136, 131):
        route.check(Problem(queries=70, keys=keys, heads=3, bias=axes, bias_f32=wide))


@pytest.mark.parametrize("keys", [1, 9, 130, 132, 512])
@pytest.mark.parametrize("wide", [False, True], ids=["bias16", "bias32"])
def test_bias_row_alignment(route, keys, wide):
    route.check(Problem(queries=129, keys=keys, bias="hst", bias_f32=wide, scale=1.0))


@cases(
    **{name: CROSS.but(**options) for name, options in FEATURES.items()},
    small_cap=CROSS.but(softcap=0.5),
    large_cap=CROSS.but(softcap=50.0, scale=0.5),
    alibi_top_left=CROSS.but(alibi=True, alignment="top_left"),
    sinks_of_blind_rows=CROSS.but(keys=30, causal=True, sinks=True, output_lse=True),
    lse_of_blind_rows=CROSS.but(keys=30, causal=True, output_lse=True),
    lse_in_other_layout=CROSS.but(batch=3, out_layout="sbhd", output_lse=True),
)
def test_feature(route, problem):
    route.check(problem)


@pytest.mark.parametrize("first", FEATURES)
def test_feature_pairs(route, first):
    names = list(FEATURES)
    for second in names[: names.index(first)]:
        route.check(CROSS.but(**FEATURES[first], **FEATURES[second]))
    others = {k: v for name in names if name != first for k, v in FEATURES[name].items()}
    route.check(CROSS.but(**others))


@pytest.mark.parametrize("scale", [0.0, -0.125, 1e-6, 1.0, -2.0])
def test_scale(route, scale):
    route.check(Problem(scale=scale, output_lse=True))
    route.check(Problem(scale=scale, causal=True, key_mask="holes"))
    route.check(Problem(scale=scale, bias="st", softcap=20.0))


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize(
    ("scale", "softcap"),
    [(0.1, 50.0), (0.1, 4.0), (-0.1, 8.0), (1e-6, 50.0), (0.1, 1e9), (9, 1e-3)],
)
def test_soft_cap_over_many_keys(route, size, scale, softcap):
    """Some scores outgrow the cap's polynomials late, and some caps leave them no terms in FP32."""
    problem = Problem(queries=130, keys=900, batch=1, size=size, scale=scale, softcap=softcap)
    tensors = route.tensors(problem)
    tensors["k"][:, 400] *= 8
    tensors["k"][:, 700] *= 30
    route.check(problem, tensors)


@pytest.mark.parametrize("size", [64, 128, 256])
@cases(
    middle=CROSS.but(queries=700, keys=900),
    window=CROSS.but(queries=700, keys=900, window_left=333, window_right=200),
    hidden_diagonal=CROSS.but(keys=1500, kv_lengths=(1500,), key_mask="right"),
    past_the_keys=CROSS.but(queries=900, keys=400, alignment="top_left"),
    several_intervals=CROSS.but(queries=70, keys=40_000, causal=True),
)
def test_alibi_on_both_sides_of_the_diagonal(route, size, problem):
    """A kernel may start at the diagonal, and take the keys before it last."""
    problem = problem.but(size=size, alibi=True)
    tensors = route.tensors(problem)
    tensors["alibi_slopes"][:] = torch.tensor([0.5, 0.01, 1e-5, -1e-3])
    route.check(problem, tensors)


@pytest.mark.parametrize("slope", [0.002, 0.02, 0.1, -0.1])
@pytest.mark.parametrize("options", [{}, {"output_lse": True}, {"bias": "t"}], ids=str)
def test_maximum_moves_with_every_key(route, slope, options):
    """Each tile must rescale what came before, whichever end the kernel starts from."""
    problem = Problem(queries=130, keys=1100, batch=1, **options)
    tensors = route.tensors(problem)
    tensors["q"][..., 0] = 8
    tensors["k"][..., 0] = slope * torch.arange(1100).view(1, -1, 1)
    route.check(problem, tensors)


@pytest.mark.parametrize("size", [32, 40, 64, 72, 128])
@pytest.mark.parametrize("lead", [6, 10.3, 10.5, 30, 100, 3000])
def test_one_key_far_ahead(route, size, lead):
    """A kernel whose reference lags must notice any single key that outgrows it."""
    problem = Problem(queries=200, keys=400, batch=1, heads=8, size=size, scale=0.125)
    tensors = route.tensors(problem)
    tensors["q"][..., 0], tensors["k"][..., 0] = 0, 0
    tensors["q"][:, 3::7, :, 0] = 8
    for head, key in enumerate([0, 35, 127, 128, 203, 256, 385, 399]):
        tensors["k"][:, key, head, 0] = lead
    route.check(problem, tensors)


@pytest.mark.parametrize("size", [64, 128])
def test_scores_whose_rounding_exceeds_any_exponent(route, size):
    """Scaling a score of 2^35 rounds it by hundreds, so the maximum must be subtracted first."""
    problem = Problem(queries=40, keys=300, size=size, scale=0.7)
    tensors = route.tensors(problem)
    tensors["q"][:], tensors["k"][:] = 24576, 20480
    route.check(problem, tensors)


@pytest.mark.parametrize("sign", [1, -1])
def test_dot_product_beyond_fp16(route, sign):
    """Every raw score is 102,400, and the result is the mean of V."""
    problem = Problem(queries=16)
    tensors = route.tensors(problem)
    tensors["q"][:], tensors["k"][:] = 40, 40 * sign
    route.check(problem, tensors)


def test_large_activations(route):
    problem = Problem(queries=576, batch=1)
    tensors = route.tensors(problem)
    gains = {"q": 5, "k": 5, "v": 8000}
    route.check(problem, {name: tensors[name] * gain for name, gain in gains.items()})


@pytest.mark.parametrize("fill", [-65504.0, LOWEST, -math.inf])
def test_left_padding_as_a_bias(route, fill):
    """With a causal mask the padding's own rows see only the fill, on top of scores near -20."""
    problem = Problem(queries=4, causal=True)
    tensors = route.tensors(problem)
    tensors["q"][..., 0], tensors["k"][..., 0] = 16, -10
    bias = torch.tensor([fill, fill, 0, 0]).view(1, 1, 1, 4)
    for dtype in (torch.float32, tensors["q"].dtype):
        run = route.prepare(problem, tensors | {"bias": bias.to(dtype)})
        run.launch()
        # Beside -65504 an FP32 score keeps 8 bits of fraction, so float64 is no yardstick there.
        run.check(first_query=2 if fill == -65504 else 0)
        assert run.out.isfinite().all()


@pytest.mark.parametrize("fill", [LOWEST, -math.inf])
@pytest.mark.parametrize("keys", [8, 300])
def test_row_that_the_bias_hides(route, fill, keys):
    """A finite fill gives the mean of V, and -inf gives zeros."""
    problem = Problem(queries=8, keys=keys, bias="st", bias_f32=True, output_lse=fill != LOWEST)
    _check_hidden_rows(route, problem, fill)


@pytest.mark.parametrize("fill", [LOWEST, -3e38, -math.inf])
def test_window_that_the_bias_hides(route, fill):
    _check_hidden_rows(
        route, Problem(batch=900, queries=20, size=32, bias="st", bias_f32=True), fill
    )


def _check_hidden_rows(route, problem, fill):
    tensors = route.tensors(problem)
    tensors["bias"][:, :, 3] = fill
    tensors["bias"][:, :, 4, :-1] = fill
    tensors["bias"][:, :, 5, 1:] = fill
    tensors["bias"][:, :, 16:] = fill
    route.check(problem, tensors)


@pytest.mark.parametrize("sink", [-math.inf, -200.0, 88.0, 92.0, 200.0])
@pytest.mark.parametrize("lse", [False, True])
def test_extreme_sink(route, sink, lse):
    """Near 90, what the sink leaves to the keys is subnormal in FP32 and BF16."""
    problem = Problem(keys=100, causal=True, output_lse=lse)
    route.check(problem, route.tensors(problem) | {"sinks": torch.tensor([sink, 0])})
