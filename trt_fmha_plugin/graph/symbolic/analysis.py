"""Runs the shape and value rules over a scope."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass

import onnx

from trt_fmha_plugin.graph.dataflow import PRODUCTS
from trt_fmha_plugin.graph.scope import Node, Scope, arg, kind, result
from trt_fmha_plugin.graph.symbolic import shapes, values
from trt_fmha_plugin.graph.symbolic.facts import (
    FLOATS,
    WIDE_INTEGERS,
    Call,
    Info,
    Lengths,
    Unknown,
    count,
    poly_array,
    sizes,
)
from trt_fmha_plugin.graph.symbolic.poly import Poly, Symbol

# An equality found late can settle a Slice or Reshape met earlier, so the pass is repeated.
_MAX_PASSES = 4
_MASK_ENDS = ("CumSum", "Exp", "LogSoftmax", "Shape", "Size", "Softmax")
_RESAMPLING = ("AveragePool", "Conv", "ConvTranspose", "LpPool", "MaxPool", "Resize")
# What a rule raises on a node that is malformed, or beyond it.
_RULE_ERRORS = (Unknown, LookupError, ValueError, ArithmeticError, onnx.checker.ValidationError)


@dataclass(frozen=True)
class Source:
    """Where a graph holds a symbol: the length of an axis, or an element of a small tensor."""

    tensor: str
    position: int
    is_element: bool


class Analysis:
    """The Info of every tensor that a scope can see."""

    def __init__(
        self,
        scope: Scope,
        outer: Analysis | None = None,
        passes: int = _MAX_PASSES,
        *,
        strict: bool = False,
        lengths: Lengths | None = None,
    ) -> None:
        self.scope = scope
        self._outer = outer
        self.lengths: Lengths = lengths or Lengths(outer.lengths if outer else None, strict=strict)
        self.settle(passes)

    def settle(self, passes: int = _MAX_PASSES) -> None:
        """Runs the rules until they find no new equality. Call it again after adding some."""
        for _ in range(passes):
            known = len(self.lengths.equal), len(self.lengths.nonempty)
            self._infos: dict[str, tuple[int, Info]] = {}
            self._sources: dict[Symbol, Source] = {}
            self._run()
            if (len(self.lengths.equal), len(self.lengths.nonempty)) == known:
                break

    def __getitem__(self, name: str) -> Info:
        version, info = self._infos.get(name, (-1, None))
        if info is None:
            info = self._unseen(name)
        if version != len(self.lengths.equal):
            info = self._resolved(info)
            self._infos[name] = (len(self.lengths.equal), info)
        return info

    @functools.cached_property
    def strict(self) -> Analysis:
        """The same scope with strict lengths, whose symbols are its own."""
        if self.lengths.strict:
            return self
        return Analysis(self.scope, self._outer and self._outer.strict, strict=True)

    @functools.cached_property
    def strictest(self) -> Analysis:
        """For the main graph: strict, and with no guess about the lengths that it computes."""
        return Analysis(self.scope, lengths=Lengths(strict=True).without_guesses())

    def measures_mask(self, name: str) -> bool:
        """Whether a small tensor's values follow from an axis of a mask of scores, which may be 1.

        Its Info then holds only while that axis is as long as those that it meets.
        """
        strict, pending, seen = self.strict, [name], set()
        while pending and strict is not self and strict._mask_axes:
            if (name := pending.pop()) in seen or self[name].value is None:
                continue
            seen.add(name)
            value = strict[name].value
            entries: list[Poly] = [] if value is None else list(value.flat)
            if any(strict.lengths.input_axes(entry) & strict._mask_axes for entry in entries):
                return True
            # A comparison of lengths is decided only where they are taken to be equal.
            is_open = not entries or any(
                entry.symbols and not strict.lengths.follows_inputs(entry) for entry in entries
            )
            if is_open and (node := self.scope.producer(name)):
                pending += [tensor.name for tensor in node.inputs if tensor.name]
        return False

    @functools.cached_property
    def _mask_axes(self) -> set[Symbol]:
        """Those of the inputs with more axes than a mask of tokens has."""
        names = [
            value.name
            for value in self.scope.proto.input
            if any(node.op != "Shape" for node in self.scope.readers.get(value.name, ()))
        ]
        dims = (self[name].shape or () for name in names)
        own = {s for shape in dims if len(shape) > 2 for dim in shape for s in dim.symbols}
        return own & self.lengths.of_masks | (self._outer._mask_axes if self._outer else set())

    def assume_equal_axes(self) -> None:
        """For a pass that gives the model new inputs, in which no dynamic axis broadcasts."""
        self.settle()
        self.strict = self

    def call(self, node: Node) -> Call:
        """The node with the Info of its inputs."""
        inputs = [self[tensor.name] for tensor in node.inputs]
        return Call(node, inputs, self.lengths, self.scope.document.opset)

    def source(self, symbol: Symbol) -> Source | None:
        """The earliest place that holds a symbol."""
        if self._outer and self.scope.holder and (outer := self._outer.source(symbol)):
            positions = self._outer.scope.positions
            if positions.get(outer.tensor, -1) < positions[result(self.scope.holder)]:
                return outer
        return self._sources.get(symbol)

    def shapeless(self, name: str) -> Node | None:
        """The first node of this scope before a tensor whose output has no known shape."""
        return self._shapeless.get(name)

    @functools.cached_property
    def _shapeless(self) -> dict[str, Node]:
        origins: dict[str, Node] = {}
        for node in self.scope.nodes:
            names = [tensor.name for tensor in node.inputs]
            origin = next((origins[name] for name in names if name in origins), None)
            # An input without a shape is not the fault of the node that reads it.
            known = all(self[name].shape is not None for name in names if name)
            for tensor in node.outputs:
                if origin or (known and tensor.name and self[tensor.name].shape is None):
                    origins[tensor.name] = origin or node
        return origins

    def _run(self) -> None:
        for position, value in enumerate(self.scope.proto.input):
            if value.name in self.scope.defaults or value.name not in self.scope.stored:
                self._record(value.name, self._input(value, position))
        for node in self.scope.nodes:
            if node.outputs and node.outputs[0].name not in self.scope.stored:
                self._visit(node)

    def _input(self, value: onnx.ValueInfoProto, position: int) -> Info:
        tensor, holder = value.type.tensor_type, self.scope.holder
        if not tensor.HasField("shape"):
            if self._outer is None or holder is None or kind(holder) != "Loop" or position < 2:
                return Info(tensor.elem_type)
            return self._of_rank(self._outer[arg(holder, position)], value.name)
        is_mask = self.lengths.strict and self._only_masks(value.name)
        dims = tuple(
            Poly(dim.dim_value)
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else self.lengths.input_axis(
                (id(self.scope), value.name, axis), dim.dim_param, of_mask=is_mask
            )
            for axis, dim in enumerate(tensor.shape.dim)
        )
        return Info(tensor.elem_type, dims, weight=value.name in self.scope.defaults)

    def _only_masks(self, name: str) -> bool:
        """Whether an input's values reach no product but through a Softmax, or as positions."""
        pending, seen = [name], {name}
        while pending:
            source = pending.pop()
            for node in self.scope.readers.get(source, ()):
                is_fused = "Attention" in node.op
                is_operand = is_fused and source in [x.name for x in node.inputs[:3]]
                if node.op in PRODUCTS or is_operand or id(node) in self.scope.bodies:
                    return False
                if not is_fused and node.op not in _MASK_ENDS:
                    new = {tensor.name for tensor in node.outputs} - seen
                    seen |= new
                    pending += new
        return True

    def _of_rank(self, first: Info, name: str) -> Info:
        """A value that a Loop carries keeps its type and rank, while its lengths may change."""
        if first.shape == () and first.dtype in FLOATS:
            return Info(first.dtype)  # except a sum that starts as one number
        axes = range(len(first.shape or ()))
        dims = tuple(self.lengths.symbol(id(self.scope), name, axis) for axis in axes)
        return Info(first.dtype, first.shape and dims)

    def _unseen(self, name: str) -> Info:
        if self._outer is not None and self.scope.owner(name) is not self.scope:
            return self._outer[name]
        tensor = self.scope.stored.get(name)
        if tensor is None:
            return Info(weight=not name)
        info = Info(tensor.data_type, tuple(map(Poly, tensor.dims)), weight=True)
        if values.is_small(info) and self.scope.constant(name) is not None:
            number = float if info.dtype in FLOATS else int
            entries = [Poly(number(entry)) for entry in self.scope.read(tensor).flat]
            return dataclasses.replace(info, value=poly_array(entries, tensor.dims))
        return info

    def _visit(self, node: Node) -> None:
        call = self.call(node)
        infos = self._apply_rules(call)
        weight = id(node) not in self.scope.bodies and all(info.weight for info in call.inputs)
        for position, tensor in enumerate(node.outputs):
            info = infos[position] if position < len(infos) else Info()
            if info.shape is None or not info.dtype:
                info = self._with_declared(call, position, info)
            if kind(node) in _RESAMPLING:
                made = {symbol for dim in info.shape or () for symbol in dim.symbols}
                self.lengths.resampled |= made - self._sources.keys()
            value = info.value
            folds = position == 0 or kind(node) == "Split"
            if value is None and folds and node.inputs and values.is_small(info):
                try:
                    value = values.fold(call, info)
                except _RULE_ERRORS:
                    value = None
            if tensor.name:
                self._record(tensor.name, Info(info.dtype, info.shape, value, info.offsets, weight))

    def _apply_rules(self, call: Call) -> list[Info]:
        try:
            if id(call.node) in self.scope.bodies:
                return self._control_flow(call)
            if rule := shapes.RULES.get(kind(call.node)):
                return rule(call)
        except _RULE_ERRORS:
            pass
        try:
            if id(call.node) not in self.scope.bodies:
                proto = self.scope.proto_of(call.node)
                return shapes.infer_with_onnx(call, proto, self.scope.document.opset)
        except _RULE_ERRORS:
            pass
        return []

    def _control_flow(self, call: Call) -> list[Info]:
        if kind(call.node) == "Loop":
            pairs = zip(call.inputs[2:], call.node.outputs, strict=False)
            return [self._of_rank(first, tensor.name) for first, tensor in pairs]
        if kind(call.node) != "If":
            raise Unknown
        bodies = self.scope.bodies[id(call.node)]
        taken = call.inputs[0].number
        names = ["else_branch", "then_branch"]
        branches = [bodies[name] for name in (names if taken is None else [names[bool(taken)]])]
        analyses = [Analysis(branch, self, passes=1) for branch in branches]
        infos = []
        for output in range(len(call.node.outputs)):
            results = [inner[inner.scope.outputs[output]] for inner in analyses]
            first, last = results[0], results[-1]
            if taken is not None:
                infos.append(Info(first.dtype, first.shape, first.value))
            elif first.shape is None or last.shape is None or len(first.dims) != len(last.dims):
                infos.append(Info(first.dtype))
            else:
                axes = enumerate(zip(first.dims, last.dims, strict=True))
                dims = tuple(a if a == b else call.fresh(axis, output) for axis, (a, b) in axes)
                infos.append(Info(first.dtype, dims))
        return infos

    def _with_declared(self, call: Call, position: int, info: Info) -> Info:
        """Takes what no rule gives from the file."""
        declared = self.scope.declared.get(call.node.outputs[position].name)
        tensor = (declared or onnx.ValueInfoProto()).type.tensor_type
        shape = info.shape
        if shape is None and tensor.shape.dim:
            # A fixed shape among dynamic ones may date from before the inputs were made dynamic.
            known = [dim for other in call.inputs for dim in other.shape or ()]
            stale = all(d.dim_value for d in tensor.shape.dim) and any(d.symbols for d in known)
            shape = tuple(
                call.fresh(axis, position) if stale or dim.dim_value <= 0 else Poly(dim.dim_value)
                for axis, dim in enumerate(tensor.shape.dim)
            )
        alike = call.inputs if kind(call.node) in ("MatMul", *values.ARITHMETIC) else ()
        if call.node.op == "CustomQKVToContextPluginDynamic":
            alike = call.inputs[:1]
        return Info(info.dtype or max([tensor.elem_type, *(x.dtype for x in alike)]), shape)

    def _record(self, name: str, info: Info) -> None:
        is_scalar = info.shape is not None and len(info.shape) <= 1 and count(info.shape) == 1
        if info.value is None and is_scalar and info.dtype in WIDE_INTEGERS:
            unknown = self.lengths.symbol(id(self.scope), name, data=True)
            info = dataclasses.replace(info, value=poly_array([unknown], sizes(info.dims)))
        self._infos[name] = (-1, info)
        info = self[name]
        for position, dim in enumerate(info.shape or ()):
            if symbol := dim.symbol:
                self._sources.setdefault(symbol, Source(name, position, False))
        if info.value is not None and info.dtype in WIDE_INTEGERS:
            for position, entry in enumerate(info.value.flat):
                if symbol := entry.symbol:
                    self._sources.setdefault(symbol, Source(name, position, True))

    def _resolved(self, info: Info) -> Info:
        if not self.lengths.equal or info.shape is None:
            return info
        resolve, value = self.lengths.resolve, info.value
        if value is not None:
            value = poly_array([resolve(entry) for entry in value.flat], value.shape)
        offsets = info.offsets and tuple(map(resolve, info.offsets))
        return Info(info.dtype, tuple(map(resolve, info.shape)), value, offsets, info.weight)
