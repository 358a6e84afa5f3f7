"""Runs problems through the host, and says compactly what is wrong with a result."""

import contextlib
import functools
import gc
import math
import uuid

import pytest

from trt_fmha_plugin.ops.forms import FORMS, FP4, HALVES, Form
from trt_fmha_plugin.ops.operators import ATTENTION, FP4_BLOCK, FP8
from trt_fmha_plugin.runtime import support
from trt_fmha_plugin.runtime.host import Layer, TensorDesc

from .device import Buffer, is_lost, poisoned, torch, wait
from .problems import arrange, expect, fit, from_layout, make_tensors
from .refusals import expected_refusal

# isort: split
from trt_fmha_plugin.bench.quantised import E4M3, from_fp4
from trt_fmha_plugin.bench.reference import FP8_OVERALL, LIMITS, weight_type

# Each route's family, and the older SM whose PTX it runs.
ROUTES = {
    "via_gen": ("gen", None),
    "via_bert": ("bert", None),
    "via_sm75": ("bert", 75),
    "via_decode": ("decode", None),
    "via_sm80": ("decode", 80),
}
# The second half of a route's name, which spells the types as a kernel's name does.
_SHORT = {"float16": "f16", "bfloat16": "bf16", "int8": "int8", FP8: "e4m3", FP4: "e2m1"}
_FEWEST_ROWS_OF_A_MEAN = 128
# A fault costs a worker, so a broken kernel or route is given up.
_FAULTS_PER_KERNEL, _FAULTS_PER_ROUTE = 3, 8


def _short_name(form):
    return "_".join(
        [*map(_SHORT.get, dict.fromkeys((form.q, form.kv))), *["fly"] * form.on_the_fly]
    )


def route_name(path, variant):
    """Of the route for a kernel's types."""
    return f"{path}-{_short_name(Form(variant.dtype, variant.kv_dtype))}"


@contextlib.contextmanager
def switches(**values):
    """Sets TRT_FMHA_ variables.

    `mock.patch.dict` would clear and refill the whole environment, which other threads read.
    """
    with pytest.MonkeyPatch.context() as patch:
        for name, value in values.items():
            patch.setenv(f"TRT_FMHA_{name}", str(value or ""))
        yield


@contextlib.contextmanager
def garbage_kept():
    """Destroying an earlier test's graph would spoil a capture."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def capture(launch):
    """A CUDA graph of what `launch` does, and what it returns."""
    graph = torch.cuda.CUDAGraph()
    with garbage_kept(), torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            return graph, launch()
        finally:
            graph.capture_end()


@functools.cache
def device_sm():
    major, minor = torch.cuda.get_device_capability()
    return 10 * major + minor


needs_hopper = pytest.mark.skipif(device_sm() != 90, reason="needs a Hopper GPU")


@functools.cache
def _kernels():
    return {variant.name: variant for variant in support.variants()}


def _shapes_and_bias_type(inputs):
    shapes = {name: tuple(tensor.shape) for name, tensor in inputs.items()}
    return shapes, str(inputs["bias"].dtype).removeprefix(
        "torch."
    ) if "bias" in inputs else "float32"


class Call:
    """One node with its buffers.

    `context` may come from another call of the same node. A `dynamic` one takes smaller shapes.
    """

    def __init__(self, op_type, attributes, inputs, context=None, dynamic=False):
        self.inputs = {name: Buffer(tensor) for name, tensor in inputs.items()}
        self.shapes = [buffer.shape for buffer in self.inputs.values()]
        descs = [
            TensorDesc(str(buffer.dtype).removeprefix("torch."), buffer.shape)
            for buffer in self.inputs.values()
        ]
        self.layer = Layer(op_type, attributes, descs, max_shapes=self.shapes if dynamic else None)
        self.context = context or self.layer.create_context()
        self.outputs = [
            Buffer(poisoned(desc.shape, getattr(torch, desc.dtype)))
            for desc in self.layer.output_descs(self.shapes)
        ]

    def poison_outputs(self):
        for buffer in self.outputs:
            buffer.write(poisoned(buffer.shape, buffer.dtype))

    def launch(self):
        self.context.enqueue(
            self.shapes,
            [buffer.pointer for buffer in self.inputs.values()],
            [buffer.pointer for buffer in self.outputs],
            torch.cuda.current_stream().cuda_stream,
        )

    def capture(self):
        """A CUDA graph of two launches, so that one follows another without a gap."""
        return capture(lambda: (self.launch(), self.launch()))[0]

    def finish(self):
        """The outputs on the CPU, provided that nothing faulted or wrote beside them."""
        try:
            wait()
        except RuntimeError as error:
            self.fail(str(error).splitlines()[0])
        results = [buffer.read() for buffer in self.outputs]
        for index, (tensor, overruns) in enumerate(results):
            if overruns:
                self.fail(
                    f"wrote bytes {_spans(overruns)} of output {index} ({tensor.nbytes} long)"
                )
        return [tensor for tensor, _ in results]

    def fail(self, message):
        pytest.fail(message, pytrace=False)


class Run(Call):
    """An attention problem on one route."""

    def __init__(self, route, problem, tensors, **options):
        self.route, self.problem, self.tensors = route, problem, tensors
        self.spec, inputs = arrange(problem, tensors, route.form)
        self.kernel = route.plan_or_skip(self.spec, inputs).variant.name
        route.skip_if_given_up(self.kernel)
        with route.environment():
            super().__init__(ATTENTION, self.spec.to_attributes(), inputs, **options)

    def load(self, problem):
        """Puts another problem of the same shapes into the buffers."""
        self.problem, self.tensors = self.route.fit(problem), self.route.tensors(problem)
        for name, tensor in arrange(self.problem, self.tensors, self.route.form)[1].items():
            self.inputs[name].write(tensor)
        self.poison_outputs()

    def check(self, first_query=0):
        """Compares the last launch with the reference."""
        self._results = self.finish()
        expected = expect(self.problem, self.spec, self.tensors)
        if self.spec.out_type == "e2m1":
            packed = from_layout(self._results[0], self.problem, 2)
            scales = from_layout(self._results[-1], self.problem, FP4_BLOCK)
            self.out, errors = from_fp4(packed, scales), expected.errors(packed, scales).cpu()
        else:
            self.out = from_layout(self._results[0], self.problem)
            errors = expected.errors(self.out).cpu()
        errors[:, :first_query] = 0
        self._compare("out", errors, self.out, expected.out)
        weights = weight_type(self.spec, self.tensors["q"].dtype)
        if (
            weights == E4M3
            and (rows := int((expected.allowance > 0).sum())) >= _FEWEST_ROWS_OF_A_MEAN
        ):
            overall = LIMITS[E4M3] * math.sqrt(errors.square().sum() / rows)
            if overall > FP8_OVERALL:
                self.fail(f"each row is within its limit, but all are off by {overall:.3g}")
        if self.spec.output_lse:
            # An error of the logarithm is the relative error of the sum, so the same limit holds.
            got, wanted = self._results[1].transpose(1, 2).double(), expected.lse.cpu()
            assert got.shape == wanted.shape
            limit = LIMITS.get(weights, LIMITS[torch.float16])
            errors = ((got - wanted).abs() / limit).nan_to_num(math.inf)
            errors[(got == wanted) | wanted.isnan()] = 0
            self._compare("lse", errors, got[..., None], wanted[..., None])

    def check_replays(self, problems):
        """One captured graph serves each of these problems, which have this one's shapes."""
        graph = self.capture()
        for problem in problems:
            self.load(problem)
            graph.replay()
            self.check()

    def repeat(self, times):
        """Further launches give the same bits as the checked one."""
        for launch in range(2, times + 2):
            self.poison_outputs()
            self.launch()
            for again, first in zip(self.finish(), self._results, strict=True):
                if changed := int((again.view(torch.uint8) != first.view(torch.uint8)).sum()):
                    self.check()
                    self.fail(f"launch {launch} changed {changed} bytes, within the error limit")

    def survive_garbage(self):
        """Wrong lengths, offsets and pages touch nothing outside, and leave no trace behind."""
        garbage = torch.tensor([2**31 - 1, -1, 5, -(2**31), 1 << 20, 127, -128], dtype=torch.int32)
        for shift in range(3):
            for name in {"page_table", "kv_lengths", "q_offsets"} & set(self.inputs):
                shape = self.inputs[name].shape
                places = (torch.arange(math.prod(shape)) + shift) % len(garbage)
                self.inputs[name].write(garbage[places].view(shape))
            self.launch()
            self.finish()
        self.route.check(self.problem, context=self.context)

    def fail(self, message):
        if is_lost():
            self.route.record_fault(self.kernel)
        super().fail(f"{self.kernel} {self.route.split or ''} {self.problem}: {message}")

    def _compare(self, name, errors, got, wanted):
        wrong = errors > 1
        if not wrong.any():
            return
        got, wanted = got.double(), wanted.cpu()
        batches, queries, heads = (_spans(axis) for axis in wrong.nonzero().T.tolist())
        difference = (got - wanted).abs().nan_to_num(math.inf)[wrong]
        columns = (difference >= difference.amax(-1, keepdim=True) / 4).any(0).nonzero()[:, 0]
        worst = tuple(int(i) for i in torch.unravel_index(errors.argmax(), errors.shape))
        first = max(int((got[worst] - wanted[worst]).abs().argmax()) - 1, 0)

        def sample(values):
            return " ".join(f"{x:.5g}" for x in values[worst][first : first + 4].tolist())

        self.fail(
            f"{name}: {int(wrong.sum())}/{wrong.numel()} rows wrong "
            f"({int(got.isnan().any(-1)[wrong].sum())} with NaN or unwritten, "
            f"{int((got == 0).all(-1)[wrong].sum())} zero; median {errors[wrong].median():.3g}x "
            f"and worst {errors.max():.3g}x the limit) at b={batches} s={queries} h={heads} "
            f"d={_spans(columns.tolist())}; (b,s,h)={worst} from d={first} "
            f"is [{sample(got)}], not [{sample(wanted)}]{_likeness(got[wrong], wanted[wrong])}"
        )


class Route:
    """A kernel family, or one kernel of it, forced for one form."""

    def __init__(self, name, fault_log, kernel=None, split=None):
        path, types = name.split("-")
        [self.form] = [form for form in FORMS.values() if _short_name(form) == types]
        self.dtype, self.kernel, self._fault_log = self.form.q, kernel, fault_log
        # A quantised form is given up on its own, and spares the others of its family.
        self.name = name if self.form.is_scaled else path
        self.family, self.sm = ROUTES[path]
        self.split = split
        if all(variant.family != self.family for variant in _kernels().values()):
            pytest.skip(f"the library was built without the {self.family} family")
        if self.family == "gen" and device_sm() != 90:
            pytest.skip("the gen family needs a Hopper GPU")
        if (self.dtype == "bfloat16" or self.family == "decode") and device_sm() < 80:
            pytest.skip("bfloat16 and the decode family need SM 80")

    def environment(self):
        """Contexts created inside it take this route."""
        return switches(FAMILY=self.family, KERNEL=self.kernel, SM=self.sm, SPLIT=self.split)

    def plans(self, spec, inputs):
        shapes, bias = _shapes_and_bias_type(inputs)
        with self.environment():
            return support.plans(spec, shapes=shapes, bias_dtype=bias, **self.form.types)

    def refusal(self, spec, inputs):
        """Why the route declines a node, or None if it takes it. Fails unless that is expected."""
        if self.plans(spec, inputs):
            return None
        shapes, bias = _shapes_and_bias_type(inputs)
        variant = _kernels().get(self.kernel)
        reason = expected_refusal(self.family, self.form, spec, shapes, bias, variant)
        if reason is None:
            name = f"{self.kernel or self.name} {self.split or ''}"
            pytest.fail(f"{name} should take {spec} with {shapes}", pytrace=False)
        return reason

    def plan_or_skip(self, spec, inputs):
        """The cheapest. Only a whole family may decline, and only in an 8-bit or 4-bit form."""
        if plans := self.plans(spec, inputs):
            return plans[0]
        message = f"{self.kernel or self.name} declines {self.refusal(spec, inputs)}"
        if self.kernel or (self.form.kv in HALVES and not self.form.is_scaled):
            pytest.fail(message, pytrace=False)
        return pytest.skip(message)

    def check_those_taken(self, problems):
        """Passes over what the form lacks or the route is meant to decline, and counts the rest."""
        taken = 0
        for problem in filter(None, (fit(problem, self.form) for problem in problems)):
            tensors = self.tensors(problem)
            if not self.refusal(*arrange(problem, tensors, self.form)):
                self.check(problem, tensors)
                taken += 1
        return taken

    def fit(self, problem):
        return fit(problem, self.form) or pytest.skip("the form lacks a feature of this problem")

    def create_context(self, layer):
        with self.environment():
            return layer.create_context()

    def tensors(self, problem, edit=None):
        return make_tensors(self.fit(problem), self.form, edit)

    def prepare(self, problem, tensors=None, **options):
        return Run(self, self.fit(problem), tensors or self.tensors(problem), **options)

    def check(self, problem, tensors=None, **options):
        """Runs the problem and compares it with the reference."""
        run = self.prepare(problem, tensors, **options)
        run.launch()
        run.check()
        return run

    def record_fault(self, kernel):
        (self._fault_log / f"{self.name}.{kernel}.{uuid.uuid4().hex}").touch()

    def skip_if_given_up(self, kernel):
        faulted = [path.name.split(".")[1] for path in self._fault_log.glob(f"{self.name}.*")]
        if len(faulted) >= _FAULTS_PER_ROUTE:
            pytest.skip(f"{self.name} has faulted too often in this run")
        if faulted.count(kernel) >= _FAULTS_PER_KERNEL:
            pytest.skip(f"{kernel} has faulted too often in this run")


def _likeness(got, wanted):
    """Names the two faults that leave wrong rows recognisable: a factor, and mixed-up columns."""
    if got.shape[-1] == 1:
        return ""
    similarity = torch.nn.functional.cosine_similarity
    gains = ((got * wanted).sum(-1) / wanted.square().sum(-1)).nan_to_num(0)
    if similarity(got, wanted, dim=-1, eps=0).median() > 0.995:
        return f"; the rows are {gains.min():.3g} to {gains.max():.3g} times the right ones"
    distance = (got.sort().values - wanted.sort().values).norm(dim=-1) / wanted.norm(dim=-1)
    return "; the rows have the right values in another order" if distance.median() < 0.04 else ""


def _spans(indices, most=6):
    """Such as 0-63,128."""
    spans = []
    for index in sorted(set(indices)):
        if spans and spans[-1][1] == index - 1:
            spans[-1][1] = index
        else:
            spans.append([index, index])
    texts = [str(first) if first == last else f"{first}-{last}" for first, last in spans]
    return ",".join(texts if len(texts) <= most else [*texts[: most - 1], "...", texts[-1]])
