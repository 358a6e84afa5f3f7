"""Every embedded kernel that this GPU runs, forced by name; and the sanitizer's subset.

This file is first in order, so that the workers share the work of compiling the PTX.
"""

import pytest

from trt_fmha_plugin.runtime import support

from .harness import ROUTES, device_sm, route_name
from .problems import Problem, ragged
from .refusals import columns_of, needs_a_copy, needs_offsets, shares_bias


def _kernels():
    """Each kernel on each route whose SM has it, which is the SM that a small problem gets."""
    for path, (family, sm) in ROUTES.items():
        if family == "decode":  # see test_decode.py
            continue
        images = [v for v in support.variants() if v.family == family]
        usable = [v for v in images if v.sm <= (sm or device_sm())]
        native = [v for v in usable if not v.ptx and v.sm // 10 == device_sm() // 10]
        chosen = native or [v for v in usable if v.ptx]
        newest = max((v.sm for v in chosen), default=None)
        for variant in chosen:
            if variant.sm == newest and not needs_a_copy(variant):
                name = route_name(path, variant)
                yield pytest.param(name, variant, id=f"{name}-{variant.name}")


def _paths(base, scored, rows=64, keys=64):
    """Small problems that reach every branch of a kernel with tiles of this size."""
    cross = base.but(queries=rows + 7, keys=2 * keys + 11)
    yield base.but(queries=rows, keys=keys)
    yield base.but(queries=5, keys=3, size=base.size - 16 or 16, v_size=base.v_size - 16 or 16)
    yield cross.but(batch=3, causal=True, kv_lengths=(2**31 - 1, keys + 1, -5), output_lse=True)
    yield cross.but(key_mask="holes", mask="tiles", window_left=keys + 30, sinks=True)
    yield cross.but(keys=40 * keys, mask="blocks", sinks=True, output_lse=True)
    yield cross.but(keys=40 * keys, mask="blocks", window_left=30 * keys + 3)
    packed = ragged((3, 0, rows + 1), before=2, after=9, size=base.size, v_size=base.v_size)
    yield packed
    yield packed.but(key_mask="holes")
    if scored:
        yield packed.but(bias="bhst", padded=(rows + 1, rows + 8))
        yield cross.but(bias="hst", softcap=8.0, alibi=True)
        yield cross.but(keys=keys + 8, bias="hst")
        long = cross.but(keys=6 * keys, heads=8)
        yield from (long.but(softcap=cap) for cap in (0.5, 4.0, 50.0))
        yield from (long.but(alibi=True, causal=causal, sinks=causal) for causal in (False, True))
        yield cross.but(keys=keys + 4, bias="bt", bias_f32=True)


def _packed_paths(base, rows, keys):
    """Likewise, for a kernel that takes nothing but packed sequences."""
    sizes = {"size": base.size, "v_size": base.v_size}
    cross = ragged((rows, 5, 2 * rows + 7, 1), (keys, 0, 6 * keys + 11, keys // 2), **sizes)
    yield cross.but(size=base.size - 16, v_size=base.v_size - 8)
    yield cross.but(causal=True, heads=4, kv_heads=2)
    yield cross.but(key_mask="holes", window_left=keys + 30, sinks=True)
    yield ragged([n * 7 % 40 for n in range(70)] + [300], heads=6, layouts="s(phd)", **sizes)


def _shared_bias_paths(base, rows, keys):
    """Likewise, for a kernel that takes nothing but short sequences with one bias."""
    whole = base.but(batch=3, queries=rows, keys=keys, bias="hst")
    yield from (whole.but(bias=axes, bias_f32=True) for axes in ("hst", "st", "ht", "hs"))
    yield whole.but(heads=6, kv_heads=2, size=base.size - 16, v_size=base.v_size - 8, scale=-0.3)
    yield whole.but(queries=1, keys=1)
    yield whole.but(batch=2, heads=700, queries=20, keys=3)
    yield whole.but(batch=701, heads=4, queries=49, keys=None, layouts="bs(phd)")


def _quantised_paths(base, rows=64, keys=64):
    """Likewise, the branches that only the quantised forms have."""
    cross = base.but(queries=rows + 7, keys=2 * keys + 11)
    yield cross.but(out_type="float16", device_scales="q k v out", blocks=(64, 64, 16))
    yield cross.but(out_type="e4m3", blocks=(128, 1, 256))
    yield cross.but(out_type="e2m1", blocks=(4, 16, 2))


def _paged_paths(base, rows=64, scored=False):
    paged = base.but(batch=2, queries=rows + 7, keys=480, kv_lengths=(480, 131))
    paged = paged.but(softcap=4.0, alibi=True) if scored else paged
    return [paged.but(page_size=size, causal=True, window_left=200) for size in (8, 96)]


def _with_steps(route, problems):
    steps = (0.0, 1 / 256) if route.form.kv == "int8" else (0.0,)
    return [problem.but(prob_scale=step) for problem in problems for step in steps]


@pytest.mark.parametrize(("name", "variant"), list(_kernels()))
def test_variant(open_route, name, variant):
    """A specialised kernel may decline what refusals.py lists, but must take something."""
    route = open_route(name, variant.name)
    base = Problem(batch=1, size=variant.head_size, v_size=columns_of(variant))
    busy = base.but(batch=17, heads=16, kv_heads=2, queries=variant.rows + 1, keys=variant.keys + 1)
    problems = [
        *_paths(base, variant.scored, variant.rows, variant.keys),
        base.but(queries=2 * variant.rows, keys=6 * variant.keys, heads=1),
        busy,
    ]
    if needs_offsets(variant):
        problems += _packed_paths(base, variant.rows, variant.keys)
    if shares_bias(variant):
        problems += _shared_bias_paths(base, variant.rows, variant.keys)
    if variant.dtype != "int8":
        problems += _paged_paths(base, variant.rows, variant.scored)
    if route.form.is_scaled:
        problems += _quantised_paths(base, variant.rows, variant.keys)
    taken = route.check_those_taken(_with_steps(route, problems))
    assert taken, f"{variant.name} took none of the problems"


@pytest.mark.sanitizer
@pytest.mark.parametrize("size", [32, 128])
def test_every_path(route, size):
    for problem in _paths(Problem(batch=1, size=size, v_size=size), scored=True, keys=128):
        route.check(problem)
    route.check(Problem(batch=70, heads=4, queries=9, size=size))
    route.check(Problem(batch=300, heads=4, queries=49, size=size, bias="hst"))


@pytest.mark.sanitizer
def test_every_int8_path(int8_route):
    for problem in _with_steps(int8_route, _paths(Problem(batch=1, v_size=64), scored=True)):
        int8_route.check(problem)


@pytest.mark.sanitizer
def test_every_quantised_path(quantised_route):
    base = Problem(batch=1, size=128, v_size=128)
    problems = [*_paths(base, scored=True, keys=128), *_quantised_paths(base), *_paged_paths(base)]
    problems += [base.but(batch=2, queries=1, keys=480, kv_lengths=(480, 131), page_size=16)]
    assert quantised_route.check_those_taken(problems)
