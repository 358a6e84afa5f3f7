"""FmhaBatchedGemm against float64 on its own quantised inputs, with every kernel and split."""

import zlib

import pytest

from trt_fmha_plugin.ops.operators import GEMM_BLOCK, GEMM_SCALES
from trt_fmha_plugin.runtime import support

from .device import torch
from .harness import Call, device_sm, switches

# isort: split
from tests.gemm_problems import Gemm, random_gemm
from trt_fmha_plugin.bench.gemm_reference import multiply

pytestmark = pytest.mark.skipif(device_sm() != 90, reason="FmhaBatchedGemm needs a Hopper GPU")

KERNELS = [variant for variant in support.variants() if variant.family == "gemm"]
SCALED = Gemm(scale=0.75, batch_scales=("a_scale", "b_scale"), tensor_scales=("out_scale",))
BLOCKS = Gemm(block_scales="ab", k=1296)
BLOCKS_OUT = BLOCKS.but(out_type="e4m3", output_block_scales=True)


def _routes():
    """Few teams, so that each has several items."""
    for kernel in KERNELS:
        splits = ["3,1", "1,3", "1,8"] if kernel.rows < GEMM_BLOCK else ["3,1", "2,pair"]
        for split in splits:
            yield pytest.param((kernel.name, split), id=f"{kernel.name}-{split}")


@pytest.fixture(params=list(_routes()))
def forced(request):
    kernel, split = request.param
    with switches(KERNEL=kernel, SPLIT=split):
        yield


class Product(Call):
    def __init__(self, problem, changes=(), **options):
        self.problem = problem
        self.spec, self.tensors = problem.build()
        self.tensors.update(changes)
        super().__init__(self.spec.op_type, self.spec.to_attributes(), self.tensors, **options)

    def run(self):
        self.launch()
        return self.finish()

    def expected(self):
        return multiply(self.spec, {name: t.cuda() for name, t in self.tensors.items()})

    def compare(self):
        """Checks the last launch, and returns its outputs."""
        outputs, expected = self.finish(), self.expected()
        errors = expected.errors(*outputs)
        if (wrong := (errors > 1).nonzero()).numel():
            first = tuple(wrong[0].tolist())
            self.fail(
                f"{len(wrong)}/{errors.numel()} wrong, up to {errors.max():.3g}x the limit, from "
                f"{wrong.amin(0).tolist()} to {wrong.amax(0).tolist()}; {first} is "
                f"{outputs[0].float()[first]:.5g}, not {expected.out[first]:.5g}"
            )
        if self.spec.output_block_scales:
            blocks = outputs[0].float().abs().split(GEMM_BLOCK, -1)
            largest = torch.stack([block.amax(-1) for block in blocks], -1)
            unused = (largest == 0) & (outputs[1] == torch.finfo(torch.float32).tiny)
            assert ((largest == 448) | unused).all(), f"{self.problem}: a block is not filled"
        return outputs

    def fail(self, message):
        super().fail(f"{self.problem}: {message}")


def check(problem, **options):
    product = Product(problem, **options)
    product.launch()
    product.compare()
    return product


def same_bits(left, right):
    pairs = zip(left, right, strict=True)
    return all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in pairs)


def test_integers_are_exact(forced):
    product = Product(Gemm(m=300, n=400, k=1168, values="integers", out_type="float16"))
    assert torch.equal(product.run()[0], product.expected().out.half().cpu())


@pytest.mark.sanitizer
def test_every_path(forced):
    check(Gemm(batch=1, m=1, n=1, k=16, layouts="mk,nk,mn"))
    check(SCALED.but(m=261, out_type="float16", layouts="mbk,nbk,mbn"))
    check(SCALED.but(n=131, out_type="e4m3", layouts="mk,bnk,bmn"))
    check(BLOCKS.but(m=140, layouts="bmk,nk,nbm"))
    check(BLOCKS_OUT.but(n=272).ragged("m", (5, 0, 270, 33), before=2, after=9))
    check(SCALED.but(block_scales="ab").ragged("n", (130, 3), after=1))


def test_random_problems(forced, request):
    first = zlib.crc32(request.node.name.encode())
    for seed in range(first, first + 4):
        check(random_gemm(seed))


@pytest.mark.parametrize("seed", range(40))
def test_the_dispatchers_choice(seed):
    check(random_gemm(seed, largest=1200))


def test_several_bands_of_tiles(forced):
    check(BLOCKS.but(m=2400, n=272, k=144))


def test_many_ragged_batches(forced):
    sizes = [0] * 70 + [n * 7 % 23 for n in range(90)] + [0] * 33
    check(SCALED.but(n=16, k=32).ragged("m", sizes, after=3))


@pytest.mark.parametrize("values", ["normal", "positive"])
def test_error_does_not_grow_with_the_depth(values):
    def error(k):
        problem = Gemm(batch=1, m=64, n=128, k=k, values=values, out_type="float16", scale=0.5)
        product = Product(problem)
        wanted = product.expected().out.cpu()
        return float((product.run()[0] - wanted).norm() / wanted.norm())

    for kernel in KERNELS:
        with switches(KERNEL=kernel.name, SPLIT="1,1"):
            short, long = error(2 * GEMM_BLOCK), error(16384)
        assert long <= 1.25 * short, kernel.name
    print(f"relative error, {values}: {short:.2e} and {long:.2e}")


def test_fp8_output_saturates():
    [out] = check(Gemm(out_type="e4m3", scale=4.0)).finish()
    assert out.float().abs().amax() == 448


def test_nan_stays_in_its_row(forced):
    problem = BLOCKS.ragged("m", (5, 40))
    clean = Product(problem)
    a = clean.tensors["a"].clone()
    a.view(torch.uint8)[5, 700] = 0x7F
    [out], [wanted] = Product(problem, {"a": a}).run(), clean.run()
    assert out[5].isnan().all()
    out[5] = wanted[5]
    assert torch.equal(out, wanted)


@pytest.mark.sanitizer
@pytest.mark.parametrize("axis", "mn")
def test_garbage_offsets_stay_inside_the_tensors(forced, axis):
    """`run` fails on a fault, or on a write beside the outputs."""
    problem = BLOCKS_OUT.but(k=144, batch_scales=GEMM_SCALES)
    problem = problem.ragged(axis, (9, 9, 150, 9), out_layout="mn" if axis == "m" else "nm")
    for offsets in ([-5, 2**31 - 1, -(2**31), 2**31 - 1, 3], [170, 3, 176, 0, 900]):
        Product(problem, {f"{axis}_offsets": torch.tensor(offsets, dtype=torch.int32)}).run()


def test_same_bits_on_repeat_and_inputs_left_alone(forced):
    product = check(BLOCKS.but(m=200, n=400))
    first = product.finish()
    for _ in range(3):
        product.poison_outputs()
        assert same_bits(product.run(), first)
    assert same_bits([own.read()[0] for own in product.inputs.values()], product.tensors.values())


@pytest.mark.parametrize("split", ["", "1,2"])
def test_more_batches_than_a_grid_axis_holds(split):
    kernel = min(KERNELS, key=lambda variant: variant.rows).name if split else ""
    with switches(KERNEL=kernel, SPLIT=split):
        check(SCALED.but(batch=65536 + 3, m=1, n=2, k=144 if split else 16))


def test_graph_replays_with_new_data_and_sizes(forced):
    problem = BLOCKS.ragged("m", (70, 0, 200), after=20)
    product = check(problem)
    graph = product.capture()
    for seed in (1, 2, 3):
        changed = problem.but(seed=seed, m_offsets=(seed, 64 * seed, 200, 290 - seed))
        product.tensors = changed.build()[1]
        for name, tensor in product.tensors.items():
            product.inputs[name].write(tensor)
        product.poison_outputs()
        graph.replay()
        assert same_bits(product.compare(), product.run())


def test_one_context_takes_new_shapes_and_addresses():
    first = check(SCALED.but(m=600), dynamic=True)
    for m in (600, 3, 130):
        check(SCALED.but(m=m, seed=m), context=first.context)


def test_early_launches_wait_for_their_inputs():
    """The second product reads the FP8 output and the block scales of the first."""
    with switches(PDL="1"):
        first = Product(BLOCKS_OUT.but(n=256, k=16384))
        second = Product(BLOCKS.but(k=256))
    second.inputs["a"], second.inputs["a_block_scales"] = first.outputs
    first.launch()
    second.launch()
    second.tensors["a"], second.tensors["a_block_scales"] = first.compare()
    second.compare()
