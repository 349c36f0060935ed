"""Walks an exported program, lowering each op that it can and leaving the rest as calls."""

import math
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves, tree_map

from kernelwright.compiler.frontend import data_loops
from kernelwright.compiler.frontend.aten import checks, fp8
from kernelwright.compiler.frontend.aten.registry import LOWERINGS, OPTIONAL, Complex, Result, Unsupported
from kernelwright.compiler.frontend.aten.views import past_assembly
from kernelwright.compiler.frontend.guards import NotCapturable, literal
from kernelwright.compiler.frontend.sources import has_safe_indices, source_of
from kernelwright.compiler.frontend.symbolic_sizes import Sizes, hint
from kernelwright.compiler.frontend.time_loops import with_loops
from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.dtypes import HALVES, SUPPORTED
from kernelwright.compiler.ir.graph import (
    LOOPS,
    Call,
    Constant,
    Gather,
    Graph,
    Input,
    Map,
    Node,
    Reduce,
    Reindex,
    Scalar,
    Source,
    reachable,
)
from kernelwright.compiler.ir.index import dense_strides, is_dense
from kernelwright.compiler.ir.sizes import Undecided, varies

LIBRARY = ("tensordot", "bilinear", "addbmm")
# The first two return an operand itself, or a view of it, without saying so. The last needs its operand's very memory.
ALIASING = ("einsum", "unsafe", "as_strided")
NUMBER_TYPES = {torch.SymFloat: torch.float64, torch.SymInt: torch.int64, torch.SymBool: torch.bool}
# These check only what the guards fix.
REDUNDANT = ("_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size")
FROM_DATA = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


def lower(
    traced: fx.Graph, inputs: Mapping[fx.Node, Input], sizes: Sizes, device: torch.device
) -> tuple[Graph, list[Any]]:
    """Also the conditions on sizes that the traced graph asserts, which are left to the guards."""
    importer = _Importer(Graph(device, list(inputs.values())), sizes)
    importer.values.update(inputs)
    data_loops.cut_bodies(traced)
    for node in traced.nodes:
        value = node.meta.get("val")
        if node in inputs or node.op == "output":
            continue
        if node.meta.get("is_token"):
            importer.values[node] = None
        elif isinstance(value, torch.SymInt) and (size := sizes.of(value)) is not None:
            importer.values[node] = size
            if node.op == "call_function" and importer.follows_data(node):
                importer.graph.effects.append(checks.is_equal(importer.translate(node), size))
        elif node.target is data_loops.loop:
            importer.values[node] = importer.loop(node)
        elif node.op == "call_function":
            importer.values[node] = made = importer.translate(node)
            if isinstance(made, Call) and made.shape and importer.follows_data(node):
                importer.graph.effects.append(checks.has_its_shape(made))
        else:
            raise NotCapturable("it holds a control-flow op or a block under autocast or another grad mode")
    importer.graph.outputs = importer.resolve(traced.output_node().args[0])
    importer.graph.effects += checks.unread(importer.graph, importer.values.values())
    for lookup in checks.partly_read(importer.graph, importer.lookups):
        labels = importer.graph.origins[lookup], importer.graph.sources.get(lookup)
        importer.require(checks.is_in_range(lookup), checks.OUT_OF_RANGE, *labels)
    return with_loops(importer.graph), importer.asserted


def _user_op(node: fx.Node) -> str:
    """The op as the user wrote it, before any decomposition."""
    own = getattr(node.target, "__name__", "").partition(".")[0]
    written = node.meta.get("torch_fn", ("", own))[1].rpartition(".")[2]
    return str(own if written == "__get__" else written).strip("_")  # a property, such as .real, hides its name


def _without_own_offset(node: fx.Node, args: list[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Composite ops pass their operand's storage offset as a number, which need not be the offset at run time."""
    at, operand = 3 + (node.target is torch.ops.aten.as_strided_scatter.default), node.all_input_nodes[0].meta["val"]
    offset = args[at] if args[at:] else kwargs.get("storage_offset")
    return (args[:at], {}) if offset == hint(operand.storage_offset()) else (args, kwargs)


def _bounds_a_count(node: fx.Node) -> bool:
    """Whether it checks the tracer's bound on what masked_select finds, which is too low if the mask is broadcast."""
    claim: Any = node.args[0]
    if not isinstance(claim, fx.Node) or claim.target is not operator.le or len(claim.all_input_nodes) != 1:
        return False
    size = claim.all_input_nodes[0]
    return size.target is torch.ops.aten.sym_size.int and size.args[0].target is torch.ops.aten.masked_select.default  # type: ignore[union-attr]


def _may_be_returned(node: fx.Node) -> bool:
    """Itself, or a view of it."""

    def passes_on(user: fx.Node) -> bool:
        if user.target is not operator.getitem and getattr(user.target, "namespace", "") != "aten":
            return True
        return getattr(user.target, "is_view", True) and _may_be_returned(user)

    return any(map(passes_on, node.users))


class _Importer:
    def __init__(self, graph: Graph, sizes: Sizes) -> None:
        self.graph, self.sizes = graph, sizes
        self.asserted: list[Any] = []
        self.lookups: list[Gather] = []
        """Those whose positions come from the user."""
        self.values: dict[fx.Node, Any] = {}
        self.labelled: set[Node] = set(graph.inputs)
        self.codes: dict[Node, Node] = {}
        """Of fp8 tensors."""

    def resolve(self, value: Any) -> Any:
        if isinstance(value, fx.Node):
            return self.values[value]
        if isinstance(value, dict):
            return {key: self.resolve(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.resolve(item) for item in value]
        if literal(value) is None:
            raise NotCapturable(f"an op takes a {type(value).__name__}")
        return value

    def follows_data(self, node: fx.Node) -> bool:
        """Whether a size that it gives may come from data. The tracer fixes such a size once it meets a fixed one."""
        if node.target is operator.getitem:
            return self.follows_data(node.all_input_nodes[0])
        values = [x for each in node.all_input_nodes for x in tree_leaves(each.meta.get("val"))]
        if node.target is torch.ops.aten.index.Tensor:
            if any(each.dtype in (torch.bool, torch.uint8) for each in values[1:]):
                return True
        elif node.meta.get("unbacked_bindings") or not FROM_DATA.isdisjoint(getattr(node.target, "tags", ())):
            return True
        sizes = (x.shape if isinstance(x, torch.Tensor) else [x] * isinstance(x, torch.SymInt) for x in values)
        return any(hint(size) is None and self.sizes.of(size) is None for each in sizes for size in each)

    def loop(self, node: fx.Node) -> Call:
        """The host runs its body, which is a graph of its own, until that gives False or the tape has been read."""
        body, inputs = node.meta["body"], dict[fx.Node, Input]()
        for each in body.graph.find_nodes(op="placeholder"):
            if not isinstance(value := each.meta["val"], torch.Tensor):
                inputs[each] = Input((), NUMBER_TYPES.get(type(value), torch.int64), "number", None)
                continue
            shape, strides = self.sizes.all_of(value.shape), self.strides(value)
            if shape is None or value.device != self.graph.device:
                raise NotCapturable("a loop reads a tensor on another device, or of a size that depends on data")
            strides = strides if is_dense(shape, strides) else dense_strides(shape)
            inputs[each] = Input(shape, value.dtype, each.name.rstrip("_0123456789") or "state", strides)
        graph, asserted = lower(body.graph, inputs, self.sizes, self.graph.device)
        first, graph.tape = int(body.tape != "reads"), body.tape
        graph.updates = dict(zip(graph.inputs, graph.outputs[first : first + body.in_place], strict=False))
        del graph.outputs[first : first + body.in_place]
        self.asserted += asserted
        call = Call((), torch.bool, f"{LOOPS}[{len(self.graph.bodies)}]", tuple(self.resolve(node.args)), {}, None)
        self.graph.bodies.append(graph)
        self.labelled.add(call)
        self.label(call, "loop", source_of(node))
        return call

    def translate(self, node: fx.Node) -> Any:
        target: Any = node.target
        args, kwargs = self.resolve(node.args), self.resolve(node.kwargs)
        name = getattr(target, "__name__", "").partition(".")[0]
        if target is operator.getitem and isinstance(args[0], list):
            return args[0][args[1]]
        if name in ("item", "_local_scalar_dense") and isinstance(args[0], Input) and args[0].strides is None:
            return args[0]
        if any(map(fp8.dtype_of, (node, *node.all_input_nodes))) and (made := self.on_codes(node, name)):
            return made
        if name in REDUNDANT:
            return None
        if name == "_assert_scalar" and self.sizes.is_assumed(claim := getattr(node.args[0], "meta", {}).get("val")):
            self.asserted.append(claim)
            return None
        if name == "_assert_scalar" and _bounds_a_count(node):
            return None
        if name.startswith("as_strided"):
            args, kwargs = _without_own_offset(node, args, kwargs)
        if isinstance(target, torch._ops.HigherOrderOperator):
            raise NotCapturable(f"it holds the higher-order op {name}")
        if not isinstance(target, torch._ops.OpOverload):
            return self.call(node, args, kwargs, "")
        try:
            return self.lowered(node, args, kwargs)
        except Unsupported as reason:
            return self.call(node, args, kwargs, str(reason) if self.tensors(node) else "", type(reason) is Complex)
        except Undecided:
            return self.call(node, args, kwargs, "its kernel would need a size that is dynamic")

    def on_codes(self, node: fx.Node, name: str) -> Any:
        """An op on fp8 tensors, as one on their codes. None if it stays as it is."""
        kinds: dict[fx.Node, Any] = {each: fp8.dtype_of(each) for each in node.all_input_nodes}
        result = fp8.dtype_of(node)
        if not fp8.works_on_codes(node, name):
            return None
        with fp8.as_bytes(node):
            if any(self.objection(x) or x.is_complex() for each in (node, *kinds) for x in self.tensors(each)):
                return None
            tensors = {each: self.values[each] for each, kind in kinds.items() if kind}
            for each, tensor in tensors.items():
                layout = self.shape(each.meta["val"]), self.strides(each.meta["val"])
                self.values[each] = codes = self.codes.setdefault(tensor, fp8.codes_of(tensor, *layout))
                if name == "_scaled_mm":
                    self.values[each] = tensor if isinstance(tensor, Input) else fp8.viewed_as(codes, kinds[each])
            made = self.with_codes_in_place(node, name, kinds, result)
            self.values.update(tensors)
        return tree_map(lambda each: fp8.viewed_as(each, result), made) if made and result else made

    def with_codes_in_place(self, node: fx.Node, name: str, kinds: Mapping[Any, Any], result: Any) -> Any:
        args, kwargs = self.resolve(node.args), self.resolve(node.kwargs)
        if name in fp8.CASTS:
            if not isinstance(source := args[at := name == "copy"], Node) or getattr(source, "strides", ()) is None:
                return None
            args[at] = fp8.converted(source, kinds[node.args[at]], result, self.graph.device)
        elif node.target is torch.ops.aten.view.dtype and result:
            return args[0] if args[0].dtype == torch.uint8 else None
        try:
            return self.lowered(node, args, kwargs)
        except (Unsupported, Undecided) as reason:
            return self.call(node, args, kwargs, OPTIONAL) if str(reason) == OPTIONAL else None

    @staticmethod
    def tensors(node: fx.Node) -> list[torch.Tensor]:
        return [value for value in tree_leaves(node.meta.get("val")) if isinstance(value, torch.Tensor)]

    def shape(self, value: torch.Tensor) -> tuple[int, ...]:
        return self.sizes.all_of(value.shape) or ()

    def strides(self, value: torch.Tensor) -> tuple[int, ...]:
        return self.sizes.all_of(value.stride()) or ()

    def objection(self, value: torch.Tensor) -> str:
        if value.layout != torch.strided or self.sizes.all_of((*value.shape, *value.stride())) is None:
            return "a size depends on data"
        if value.dtype not in (*SUPPORTED, torch.complex64, torch.complex128):
            return f"kernels do not handle {value.dtype}"
        if value.device != self.graph.device:
            return f"a tensor is on {value.device}"
        return "" if 0 not in self.shape(value) else "a tensor is empty"

    def lowered(self, node: fx.Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        target: Any = node.target
        name = target.__name__.partition(".")[0]
        library_name = "" if target.namespace == "aten" else f"{target.namespace}::"
        lowering = LOWERINGS.get(library_name + target.__name__) or LOWERINGS.get(library_name + name)
        touched = [value for each in (node, *node.all_input_nodes) for value in self.tensors(each)]
        if any(value.is_complex() for value in touched) and target.namespace == "aten":
            objection = next(filter(None, map(self.objection, touched)), "")
            raise Unsupported(objection) if objection else Complex("it works on complex numbers")
        if lowering is None:
            library = name in LIBRARY or "attention" in name
            raise Unsupported("it is a library call" if library else "no kernel is generated for this op")
        if name == "cat" and len(parts := [x for x in node.args[0] if 0 not in self.shape(x.meta["val"])]):  # type: ignore[union-attr]
            node.update_arg(0, parts)  # a cache starts as an empty vector, which joins anything
            args = self.resolve(node.args)
        results = self.tensors(node)
        if target is torch.ops.aten.view.dtype and _may_be_returned(node):
            raise Unsupported("it is a view that the caller may get")
        if name == "as_strided" and node.all_input_nodes[0].meta["val"].stride() != (1,):
            raise Unsupported("it addresses memory")
        if _user_op(node).endswith("_scatter") and not is_dense(self.shape(results[0]), self.strides(results[0])):
            raise Unsupported("its result keeps the gaps of its operand")
        operands = [value for each in node.all_input_nodes for value in self.tensors(each)]
        if objection := next(filter(None, map(self.objection, results[:1] + operands)), ""):
            raise Unsupported(objection)

        def operand(value: Any) -> Any:
            if isinstance(value, list):
                return [operand(item) for item in value]
            if isinstance(value, complex):
                raise Unsupported("it compares with a complex number")
            if isinstance(value, Input | Call) and value.strides is None:
                return Scalar((), value.dtype, value)
            return past_assembly(value) if isinstance(value, Node) and not target.is_view else value

        first_new = Constant((), torch.bool, False).serial
        out = Result(self.shape(results[0]), results[0].dtype)
        made = lowering(out, *map(operand, args), **{key: operand(value) for key, value in kwargs.items()})
        made = [made] if (single := isinstance(made, Node)) else made
        pairs = zip(made, tree_leaves(node.meta["val"]), strict=True)
        finished = [self.conform(each, value, target.is_view, first_new) for each, value in pairs]
        for new in reachable(filter(None, finished), self.labelled):
            self.labelled.add(new)
            if not target.is_view:
                self.label(new, _user_op(node), source_of(node))
            if (
                isinstance(new, Gather)
                and name != "searchsorted"
                and name != "bucketize"
                and not has_safe_indices(node)
            ):
                self.lookups.append(new)
        for condition, message in out.checks:
            self.require(condition, message, _user_op(node), source_of(node))
        self.graph.effects += checks.of_numbers(name, args, kwargs, out.dtype)
        return finished[0] if single else finished

    def require(self, condition: Node, message: str, origin: str, source: Source | None) -> None:
        self.graph.effects.append(check := checks.assertion(condition, message))
        for new in reachable([check], self.labelled):
            self.labelled.add(new)
            self.label(new, origin, source)

    def label(self, node: Node, origin: str, source: Source | None) -> None:
        self.graph.origins[node] = origin
        if source:
            self.graph.sources[node] = source

    def conform(self, made: Node | None, value: Any, is_view: bool, first_new: int) -> Node | None:
        """Give a lowering's result the shape, type and layout that PyTorch would, and a tensor of its own."""
        if value is not None and 0 in (shape := self.shape(value)):
            options = {"dtype": value.dtype, "device": value.device}
            return Call((), value.dtype, "aten.empty.memory_format", (list(shape),), options, None)
        if made is None or value is None:
            return None
        if made.dtype != value.dtype:
            narrowed = value.dtype in HALVES and made.dtype == torch.float32
            made = build.copy(made, value.dtype) if narrowed else build.cast(made, value.dtype)
        if made.numel != math.prod(shape) and any(
            n not in (1, m) for n, m in zip(made.shape[::-1], shape[::-1], strict=False)
        ):
            raise Undecided("two sizes are equal only by a guard")
        made = build.reshape(made, shape) if made.numel == math.prod(shape) else build.expand(made, shape)
        if not is_view and (isinstance(made, Reindex) or made.serial < first_new):
            made = build.copy(made)
        self.graph.layouts.setdefault(made, self.strides(value))
        if not is_view:
            self.lay_out_steps(made, first_new)
        return made

    def lay_out_steps(self, result: Node, first_new: int) -> None:
        """A step of a lowering may be stored. If it has the result's sizes, it lies as the result does."""
        if varies(*result.shape):
            return
        wide = [(size, step) for size, step in zip(result.shape, self.graph.strides(result), strict=True) if size != 1]
        if sorted(wide, key=lambda pair: -pair[1]) == wide:
            return
        for node in reachable([result], self.labelled):
            is_alike = [size for size in node.shape if size != 1] == [size for size, _ in wide]
            if is_alike and node.serial > first_new and isinstance(node, Map | Reduce):
                steps = (step for _, step in wide)
                self.graph.layouts.setdefault(node, tuple(1 if size == 1 else next(steps) for size in node.shape))

    def call(
        self, node: fx.Node, args: list[Any], kwargs: dict[str, Any], reason: str, is_complex: bool = False
    ) -> Call:
        target: Any = node.target
        value: Any = node.meta.get("val")
        if isinstance(target, torch._ops.OpOverload):
            function = f"{'aten' if target.namespace == 'aten' else f'torch.ops.{target.namespace}'}.{target.__name__}"
            aliases = target.is_view or target.namespace != "aten" or any(word in function for word in ALIASING)
        else:
            function = f"{target.__module__.removeprefix('_')}.{target.__name__}"
            aliases = target is operator.getitem and args[0].aliases
        readable = isinstance(value, torch.Tensor) and not self.objection(value)
        shape, strides = (self.shape(value), self.strides(value)) if readable else ((), None)
        dtype = value.dtype if isinstance(value, torch.Tensor) else NUMBER_TYPES.get(type(value), torch.float64)
        if not aliases:
            args = [past_assembly(each) if isinstance(each, Node) else each for each in args]
        call = Call(shape, dtype, function, tuple(args), kwargs, strides, reason, aliases, is_complex and bool(reason))
        self.labelled.add(call)
        self.label(call, self.graph.origins[args[0]] if target is operator.getitem else _user_op(node), source_of(node))
        if (
            value is None
            or node.meta.get("has_effect")
            or torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())
        ):
            self.graph.effects.append(call)
        return call
