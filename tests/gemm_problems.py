"""Seeded problems for FmhaBatchedGemm, on the CPU. Needs torch."""

import dataclasses
import itertools
import random
from dataclasses import dataclass

import torch

from trt_fmha_plugin.ops.operators import GEMM_SCALES, BatchedGemmSpec

FP8 = torch.float8_e4m3fn


@dataclass(frozen=True, kw_only=True)
class Gemm:
    batch: int = 2
    m: int = 70
    n: int = 144
    k: int = 272
    layouts: str = "bmk,bnk,bmn"
    out_type: str = "bfloat16"
    scale: float = 1.0  # each of the three attributes
    tensor_scales: tuple[str, ...] = ()  # inputs of one element
    batch_scales: tuple[str, ...] = ()
    block_scales: str = ""  # of "a", "b" or "ab"
    output_block_scales: bool = False
    m_offsets: tuple[int, ...] = ()
    n_offsets: tuple[int, ...] = ()
    values: str = "normal"  # or "integers", whose sums are exact, or "positive"
    seed: int = 0

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def ragged(self, axis, sizes, before=0, after=0, out_layout="mn"):
        offsets = tuple(itertools.accumulate(sizes, initial=before))
        operands = "mk,bnk" if axis == "m" else "bmk,nk"
        return self.but(
            batch=len(sizes),
            layouts=f"{operands},{out_layout}",
            **{axis: offsets[-1] + after, f"{axis}_offsets": offsets},
        )

    def __str__(self):
        changed = {k: v for k, v in vars(self).items() if v != getattr(Gemm, k)}
        return " ".join(f"{name}={str(value)[:60]}" for name, value in changed.items())

    def build(self):
        """The spec, and the inputs by name."""
        offsets = [name for name in ("m_offsets", "n_offsets") if getattr(self, name)]
        blocks = [f"{name}_block_scales" for name in self.block_scales]
        a_layout, b_layout, out_layout = self.layouts.split(",")
        spec = BatchedGemmSpec(
            inputs=("a", "b", *self.tensor_scales, *self.batch_scales, *blocks, *offsets),
            a_layout=a_layout,
            b_layout=b_layout,
            out_layout=out_layout,
            out_type=self.out_type,
            a_scale=self.scale,
            b_scale=self.scale,
            out_scale=self.scale,
            output_block_scales=self.output_block_scales,
        )
        generator = torch.Generator().manual_seed(self.seed)
        sizes = {"b": self.batch, "m": self.m, "n": self.n, "k": self.k}

        def make(name):
            if name in offsets:
                return torch.tensor(getattr(self, name), dtype=torch.int32)
            if name in ("a", "b"):
                values = torch.randn(spec.shape_of(name, sizes), generator=generator)
                kinds = {"normal": torch.clone, "integers": torch.round, "positive": torch.abs}
                return kinds[self.values](values).to(FP8)
            shape = (self.batch if name in self.batch_scales else 1,)
            shape = spec.shape_of(name, sizes) if name in blocks else shape
            exponents = 2 * torch.rand(shape, generator=generator) - 1
            return 2 ** (exponents.round() if self.values == "integers" else exponents)

        return spec, {name: make(name) for name in spec.inputs}


def random_gemm(seed, largest=300):
    """Any mix of the operator's features."""
    draw = random.Random(seed)

    def size():
        return draw.choice([draw.randint(1, 20), draw.randint(1, largest), 16 * draw.randint(1, 9)])

    scales = {
        name: draw.choice(["", "tensor", "batch"]) for name in ("a_scale", "b_scale", "out_scale")
    }
    problem = Gemm(
        batch=draw.randint(1, 5),
        m=size(),
        n=size(),
        k=16 * draw.randint(1, largest // 3),
        out_type=draw.choice(["float16", "bfloat16", "e4m3"]),
        scale=draw.choice([1.0, 0.75]),
        tensor_scales=tuple(name for name, kind in scales.items() if kind == "tensor"),
        batch_scales=tuple(name for name, kind in scales.items() if kind == "batch"),
        block_scales=draw.choice(["", "", "ab", "ab", "a", "b"]),
        seed=seed,
    )
    a, b = draw.choice(["bmk", "mbk", "mk"]), draw.choice(["bnk", "nbk", "nk"])
    axis, flat = draw.choice(["", "", "m", "n"]), draw.choice(["mn", "nm"])
    if axis:
        sizes = [draw.choice([0, size(), size()]) for _ in range(problem.batch)]
        problem = problem.ragged(axis, sizes, draw.choice([0, 3]), draw.choice([1, 40]))
        layouts = f"mk,{b},{flat}" if axis == "m" else f"{a},nk,{flat}"
    elif "b" in a + b:
        layouts = f"{a},{b},{draw.choice(['bmn', 'bmn', 'mbn', 'bnm', 'nbm'])}"
    else:
        problem, layouts = problem.but(batch=1), f"mk,nk,{flat}"
    blocks_out = problem.out_type == "e4m3" and layouts[-1] == ("m" if axis == "n" else "n")
    return problem.but(layouts=layouts, output_block_scales=blocks_out and draw.random() < 0.7)


def as_model(problem, opset=19):
    """The problem as an ONNX model of one node, and its feed."""
    import ml_dtypes
    import onnx_graphsurgeon as gs

    from trt_fmha_plugin.graphsurgeon import batched_gemm

    spec, tensors = problem.build()
    feed = {
        name: t.view(torch.uint8).numpy().view(ml_dtypes.float8_e4m3fn)
        if t.dtype == FP8
        else t.numpy()
        for name, t in tensors.items()
    }
    inputs = {name: gs.Variable(name, array.dtype, array.shape) for name, array in feed.items()}
    graph = gs.Graph(inputs=list(inputs.values()), opset=opset)
    attributes = {name: x for name, x in vars(spec).items() if name != "inputs"}
    outputs = batched_gemm(graph, **attributes | inputs)
    graph.outputs = list(outputs) if spec.output_block_scales else [outputs]
    graph.nodes[0].attrs.update({name: getattr(spec, name) for name in GEMM_SCALES})
    return gs.export_onnx(graph, ir_version=9), feed


def as_tensors(arrays):
    return [torch.from_numpy(x.astype("float32")).to(getattr(torch, x.dtype.name)) for x in arrays]
