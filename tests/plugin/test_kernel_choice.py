"""Which kernel each GPU gets, from the whole variant table whatever this build embeds. No GPU."""

import ctypes
import dataclasses
import importlib
import itertools
import math
from typing import NamedTuple

import pytest

from .conftest import HERE, SOURCES

TYPES = {"f32": 0, "f16": 1, "bf16": 2, "int8": 3, "e4m3": 4}
KIB = 1024
# The machine code that each SM runs, and the shared memory that one of its blocks may have.
GPUS = {
    75: (75, 64 * KIB),
    80: (80, 163 * KIB),
    86: (80, 99 * KIB),
    87: (87, 163 * KIB),
    89: (80, 99 * KIB),
    90: (90, 227 * KIB),
    100: (100, 227 * KIB),
    103: (100, 227 * KIB),
    120: (120, 99 * KIB),
    121: (120, 99 * KIB),
}
FUTURE_SM = 130
FEATURES = ("causal", "key_mask", "packed_mask", "offsets", "bias", "lse", "fixed_step")


@dataclasses.dataclass
class Question:
    """The fields of Question in choice.cpp."""

    sm: int = 90
    shared_bytes: int = 0
    forced_sm: int = 0
    cuda: int = 13000
    dtype: str = "f16"
    batch: int = 8
    heads: int = 12
    queries: int = 384
    keys: int = 384
    size: int = 64
    v_size: int = 64
    causal: bool = False
    key_mask: bool = False
    packed_mask: bool = False
    offsets: bool = False
    bias: bool = False
    lse: bool = False
    fixed_step: bool = False


class Choice(NamedTuple):
    row: object
    sm: int
    ptx: bool
    blocks: int
    shared_bytes: int
    microseconds: float


class MissError(Exception):
    pass


class Dispatcher:
    def __init__(self, library, jobs, least_cuda=lambda job: 13000):
        self._library, self._jobs = library, jobs
        library.clearImages()
        for job in jobs:
            row = job.variant
            sizes = (row.head_size, row.v_head_size, row.rows, row.keys, row.warps, row.stages)
            image = (row.name.encode(), row.family == "gen", job.sm, job.ptx)
            traits = (TYPES[row.dtype], *sizes, row.scored, row.options)
            library.addImage(*image, *traits, least_cuda(job))

    def choose(self, family="bert", kernel="", **fields):
        values = [TYPES.get(value, value) for value in dataclasses.astuple(Question(**fields))]
        question = (ctypes.c_int64 * len(values))(*values)
        answer = self._library.choose(question, family.encode(), kernel.encode()).decode()
        if answer.startswith("!"):
            raise MissError(answer[1:])
        index, blocks, shared_bytes, microseconds = answer.split()
        job = self._jobs[int(index)]
        plan = (int(blocks), int(shared_bytes), float(microseconds))
        return Choice(job.variant, job.sm, job.ptx, *plan)


@pytest.fixture(scope="module")
def library(compile_with_plugin):
    names = ["plan", "problem", "cost", "quantise", "kv_splits", "widening"]
    names += [family + part for family in ("bert", "gen", "decode") for part in ("", "_cost")]
    sources = [*(SOURCES / f"dispatch/{name}.cpp" for name in names), HERE / "choice.cpp"]
    loaded = ctypes.CDLL(str(compile_with_plugin(sources, "-shared", "-fPIC", with_plugin=False)))
    loaded.choose.restype = ctypes.c_char_p
    return loaded


@pytest.fixture
def built_for(library, monkeypatch):
    """The dispatcher of a build with these values of TRT_FMHA_ARCHS and TRT_FMHA_ONLY."""
    monkeypatch.syspath_prepend(SOURCES.parent / "cubins")
    select_jobs = importlib.import_module("build").select_jobs

    def build(archs="", only="_(bert|gen)_", **options):
        return Dispatcher(library, select_jobs(archs, only, arm=True), **options)

    return build


@pytest.fixture
def dispatcher(built_for):
    return built_for()


def types_of(sm):
    return ("f16", "int8") if sm < 80 else ("f16", "bf16", "int8")


@pytest.mark.parametrize("sm", [*GPUS, FUTURE_SM])
def test_every_gpu_runs_every_problem(dispatcher, sm):
    code, shared_bytes = GPUS.get(sm, (80, 99 * KIB))
    sizes = [(size, size) for size in range(16, 257, 16)] + [(192, 128), (16, 256)]
    wide = [(264, 264), (512, 512), (64, 512)] * (sm >= 80)
    features = [{}, *({name: True} for name in FEATURES)]
    features.append({name: name != "offsets" for name in FEATURES})
    for dtype, (size, v_size), feature, length in itertools.product(
        types_of(sm), sizes + wide, features, (1, 5000)
    ):
        if dtype == "int8" and (size, v_size) in wide:
            continue
        problem = {"size": size, "v_size": v_size, "queries": length, "keys": length, **feature}
        choice = dispatcher.choose(sm=sm, dtype=dtype, **problem)
        assert (choice.sm, choice.ptx) == (code, sm == FUTURE_SM)
        assert choice.row.dtype == dtype
        assert choice.row.head_size >= size
        assert choice.row.v_head_size >= v_size
        assert choice.row.scored or "bias" not in feature
        assert choice.shared_bytes <= shared_bytes
        assert 0 < choice.microseconds < math.inf


@pytest.mark.parametrize("sm", [*GPUS, FUTURE_SM])
def test_only_hopper_gets_the_gen_family(dispatcher, sm):
    assert dispatcher.choose(family="", sm=sm).row.family == ("gen" if sm == 90 else "bert")


@pytest.mark.parametrize(
    ("archs", "sm", "image"),
    [
        ("86", 89, (80, False)),
        ("80", 90, (80, True)),
        ("90", 120, (80, True)),
        ("90", 75, (75, True)),
        ("75", 86, (75, True)),
        ("86", 87, (80, True)),
        ("87", 89, (80, True)),
    ],
)
def test_a_gpu_left_out_of_the_build_falls_back(built_for, archs, sm, image):
    choice = built_for(archs).choose(sm=sm, size=256, v_size=256)
    assert (choice.sm, choice.ptx) == image


@pytest.mark.parametrize(("forced", "code"), [(75, 75), (80, 80), (89, 80)])
def test_a_forced_sm_runs_its_ptx_within_its_shared_memory(dispatcher, forced, code):
    choice = dispatcher.choose(family="", forced_sm=forced, size=256, v_size=256)
    assert (choice.row.family, choice.sm, choice.ptx) == ("bert", code, True)
    assert choice.shared_bytes <= GPUS[forced][1]


@pytest.mark.parametrize(("cuda", "family"), [(12080, "gen"), (12040, "bert"), (11080, "gen")])
def test_an_image_that_the_driver_cannot_load_is_the_last_resort(built_for, cuda, family):
    """With no other image it stays, so that loading it names the driver."""
    dispatcher = built_for(least_cuda=lambda job: 12080 if job.variant.family == "gen" else 12000)
    assert dispatcher.choose(family="", cuda=cuda).row.family == family


def test_kernels_that_do_not_fit_shared_memory_are_skipped(dispatcher):
    problem = {"sm": 80, "size": 64, "v_size": 64, "queries": 8192, "keys": 8192}
    needs = [dispatcher.choose(**problem).shared_bytes]
    while True:
        try:
            needs.append(dispatcher.choose(shared_bytes=needs[-1] - 1, **problem).shared_bytes)
        except MissError as miss:
            message = str(miss)
            break
        assert needs[-1] < needs[-2]
    assert len(needs) > 1
    assert f"with {needs[-1] - 1} bytes of shared memory" in message


def test_a_miss_lists_what_was_asked_and_what_exists(built_for):
    with pytest.raises(MissError) as miss:
        built_for("75").choose(family="", sm=86, dtype="bf16", causal=True)
    for part in ("bfloat16, batch 8, 384 queries", "causal", "SM 86", "none", "TRT_FMHA_ARCHS"):
        assert part in str(miss.value)


def test_a_wide_head_on_turing_names_the_remedy(dispatcher):
    with pytest.raises(MissError, match="--skip: heads above 256 need SM 80"):
        dispatcher.choose(family="", sm=75, size=512, v_size=512)


def test_fp8_on_turing_names_the_remedy(dispatcher):
    with pytest.raises(MissError, match="FP8 and FP4 need SM 80"):
        dispatcher.choose(family="", sm=75, dtype="e4m3")


def test_bfloat16_on_turing_names_the_remedy(dispatcher):
    with pytest.raises(MissError, match=r"on SM 75 .* bert for .*SM 80.*Use float16"):
        dispatcher.choose(family="", sm=75, dtype="bf16")


@pytest.mark.parametrize(
    ("forced", "variable"),
    [({"family": "gen"}, "TRT_FMHA_FAMILY=gen"), ({"kernel": "other"}, "TRT_FMHA_KERNEL=other")],
)
def test_a_miss_names_the_variable_that_caused_it(dispatcher, forced, variable):
    with pytest.raises(MissError, match=f"{variable}.*Unset"):
        dispatcher.choose(sm=80, **forced)


@pytest.mark.parametrize("feature", FEATURES)
def test_the_fastest_encoder_kernel_declines_what_it_lacks(dispatcher, feature):
    problem = {"dtype": "int8", "batch": 64}
    name = dispatcher.choose(**problem).row.name
    if feature == "key_mask":
        assert dispatcher.choose(kernel=name, key_mask=True, **problem).row.name == name
    else:
        with pytest.raises(MissError):
            dispatcher.choose(kernel=name, **{feature: True}, **problem)


def test_strides_of_4_gib_get_a_general_kernel(dispatcher):
    keys = 2**32 // (2 * 16 * 64)
    assert not dispatcher.choose(heads=16, keys=keys - 1).row.scored
    assert dispatcher.choose(heads=16, keys=keys).row.scored


@pytest.mark.parametrize("sm", [80, 90])
def test_small_problems_get_small_tiles_and_narrow_heads_narrow_kernels(dispatcher, sm):
    assert dispatcher.choose(sm=sm, batch=1, queries=128, keys=128).blocks >= 48
    assert dispatcher.choose(sm=sm, queries=4096, keys=4096).row.rows >= 128
    for size in (32, 40, 72):
        row = dispatcher.choose(sm=sm, batch=64, size=size, v_size=size).row
        assert row.head_size < size + 16


def test_the_grid_holds_a_huge_batch_or_the_plan_is_refused(dispatcher):
    assert dispatcher.choose(batch=2**20, heads=3, queries=4, keys=4).blocks == 3 * 2**20
    with pytest.raises(MissError, match="split a very large batch"):
        dispatcher.choose(family="", sm=80, batch=2**28, heads=8, queries=4, keys=4)
