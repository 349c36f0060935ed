"""A call and its gradients, as two regions. A minimum cut chooses what to save and what to compute again."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import fx, nn
from torch._decomp import decomposition_table
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.nn.utils.stateless import _reparametrize_module
from torch.overrides import TorchFunctionMode

from kernelwright.compiler.frontend.arguments import Arguments, Leaf, leaves_of
from kernelwright.compiler.frontend.capture import lookups, untraceable
from kernelwright.compiler.frontend.capture.aliasing import in_sizes
from kernelwright.compiler.frontend.capture.causal_masks import drop_causal_masks
from kernelwright.compiler.frontend.capture.eager import AsInEager, refuse_writes_through_unfold
from kernelwright.compiler.frontend.capture.effect_tokens import without_tokens
from kernelwright.compiler.frontend.capture.encoder import encoders_as_in_eager
from kernelwright.compiler.frontend.capture.export import decompositions
from kernelwright.compiler.frontend.capture.flat import FlatCall, tracing
from kernelwright.compiler.frontend.capture.followers import followers
from kernelwright.compiler.frontend.capture.lazy_logits import (
    Recipes,
    autograd_nodes,
    logits_are_lazy,
    with_lazy_logits,
)
from kernelwright.compiler.frontend.capture.logits import scale_late, spare_logits
from kernelwright.compiler.frontend.capture.loop_tapes import cut_with_gradients
from kernelwright.compiler.frontend.capture.operands import Operands
from kernelwright.compiler.frontend.capture.ragged.reach import inputs_reached
from kernelwright.compiler.frontend.capture.ragged.tracing import following_data
from kernelwright.compiler.frontend.capture.recomputation import delay_weight_gradients, recomputing_inputs, save_narrow
from kernelwright.compiler.frontend.capture.regions import Gradients, LazyLogits, Region
from kernelwright.compiler.frontend.capture.strides import EagerStrides, Layout
from kernelwright.compiler.frontend.capture.unused import skip_unused
from kernelwright.compiler.frontend.capture.watch import Trace
from kernelwright.compiler.frontend.guards import Guards, NotCapturable
from kernelwright.compiler.frontend.symbolic_sizes import Sizes
from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.graph import Graph, Input, Node, Placement

# Their decompositions scatter, or are slower than the library's kernels.
LIBRARY_GRADIENTS = ("convolution", "pool", "embedding", "upsample", "attention", "grid_sampler", "unfold", "pad")
ALSO_DECOMPOSED = "cudnn_batch_norm miopen_batch_norm _fused_rms_norm _safe_softmax log_sigmoid_forward"
ALSO_DECOMPOSED += " _log_softmax nll_loss_forward detach"  # so that a loss saves its logits, and no float32 copy


def capture_training(model: nn.Module, arguments: Arguments, device: torch.device, path: str = "") -> list[Region]:
    """Raises NotCapturable."""
    try:
        return following_data(_captured, model, arguments, device, path)
    except _SharesLogits:
        with with_lazy_logits(False):
            return following_data(_captured, model, arguments, device, path)


def _captured(model: nn.Module, arguments: Arguments, device: torch.device, path: str) -> list[Region]:
    tensors = {at: leaf for at, leaf in leaves_of(arguments)[0].items() if isinstance(leaf, Leaf)}
    call = FlatCall(model, arguments, tensors)
    joint = _Joint(call)
    try:
        joint.trace_with(_NotingConvolutions())
    except _Convolves:
        try:
            (joint := _Joint(call, joint.placements)).trace_with(_ChannelsLast())
        except NotCapturable:
            (joint := _Joint(call)).trace_with(contextlib.nullcontext())
    return joint.regions(device, path)


@functools.cache
def _decompositions() -> dict[Any, Any]:
    def is_wanted(op: Any) -> bool:
        return "backward" in op.__name__ and not any(word in op.__name__ for word in LIBRARY_GRADIENTS)

    named = decompositions(ALSO_DECOMPOSED)
    return {op: function for op, function in decomposition_table.items() if is_wanted(op)} | named


def _is_convolution(func: Any, args: Any) -> bool:
    return func is torch.conv2d and len(args) > 1 and args[0].dim() == 4 and args[0].dtype != torch.float64


class _NotingConvolutions(TorchFunctionMode):
    convolves = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.convolves |= _is_convolution(func, args)
        return func(*args, **(kwargs or {}))


class _ChannelsLast(TorchFunctionMode):
    """Libraries convolve faster so, and what is saved for the gradients then needs no conversion either."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_convolution(func, args):
            args = (*(each.contiguous(memory_format=torch.channels_last) for each in args[:2]), *args[2:])
        return func(*args, **(kwargs or {}))


class _Convolves(BaseException):
    """Ends a trace that is better done channels-last, once it has shown how the results lie in eager."""


class _SharesLogits(BaseException):
    """Ends a trace in which a slice of the logits has to be a view of them."""


class _Traced(BaseException):
    """Ends the trace once the graph has been cut in two."""


class _Joint:
    forward: fx.GraphModule
    backward: fx.GraphModule
    eager: AsInEager
    tokens: int
    """How many come first among the forward graph's inputs and outputs."""

    def __init__(self, call: FlatCall, placements: dict[int, Placement] | None = None) -> None:
        """`placements` are given if the trace's own layouts will not be eager's."""
        self.call, self.trace = call, Trace(follows_grad_mode=True, selections={})
        self.strides = EagerStrides() if placements is None else None
        self.weights = {**dict(call.model.named_parameters()), **dict(call.model.named_buffers())}
        self.eager_placements, self.placements = placements, dict[int, Placement]()
        self.written: list[int] = []
        self.tracked: list[int] = []
        self.needs_gradient: list[bool] = []
        self.reached: list[set[int]] = []
        """For each result, the inputs to which autograd would take its gradient."""
        self.own_leaves: set[int] = set()
        """The results that need a gradient whatever the inputs do."""
        self.owners: list[int] = []
        """For each output, the tensor that it is or views. Positions count as a placement's `owner` does."""
        self.results: list[int] = []
        """The owners that the graph returns."""
        self.inputs: dict[int, int] = {}
        """The other owners, with their positions among the inputs."""
        self.offsets: list[int | None] = []
        self.followers: dict[int, list[int]] = {}
        self.lazy: list[tuple[int, str, torch.dtype, list[int]]] = []
        """As a `LazyLogits`, with its weights' positions among the inputs."""

    def without_logits(self, outputs: list[Any], values: Sequence[torch.Tensor], recipes: Recipes) -> list[Any]:
        """With the hidden states in place of logits that can be made later."""
        if not recipes.slices_act_as_views(outputs, self.eager.aliasing):
            raise _SharesLogits
        outputs, places, self.lazy = list(outputs), {id(each): at for at, each in enumerate(values)}, []
        for at, recipe in recipes.lazy(outputs, values, self.eager.aliasing).items():
            self.lazy.append((at, recipe.text, outputs[at].dtype, [places[id(x)] for x in recipe.operands[1:]]))
            with self.eager:
                outputs[at] = recipe.operands[0].clone()
        return outputs

    def results_of(self, outputs: list[torch.Tensor], values: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """One tensor for each memory. Views are taken outside the graph, where autograd sees them."""
        tensors, places = outputs, {id(each): at for at, each in enumerate(values)}
        if self.eager_placements is not None:
            self.placements = self.eager_placements
        else:
            tensors, self.placements = self.eager.aliasing.placements(outputs)
        given = {each.owner for each in self.placements.values() if each.order is None}
        self.inputs = {owner: places[id(tensors[owner])] for owner in given if id(tensors[owner]) in places}
        self.placements = {at: x for at, x in self.placements.items() if x.order is not None or x.owner in self.inputs}
        if any(
            self.eager.aliasing.base(x).is_input
            for at, x in enumerate(outputs)
            if at not in self.placements and Layout.of(x)
        ):
            raise NotCapturable("it returns a view of an input, with a gradient that as_strided would not give")
        self.owners = [self.placements[at].owner if at in self.placements else at for at in range(len(outputs))]
        self.results = [owner for owner in dict.fromkeys(self.owners) if owner not in self.inputs]
        self.offsets = [places.get(id(each)) for each in self.eager.offsets]
        return [tensors[owner] for owner in self.results]

    def trace_with(self, layout: Any) -> None:
        from torch._functorch.aot_autograd import aot_function  # these load Dynamo, which a saved result does not need
        from torch._functorch.partitioners import min_cut_rematerialization_partition

        def flat(*values: Any) -> list[torch.Tensor]:
            weights = dict(zip(self.weights, values[len(self.call.leaves) :], strict=True))
            self.eager = AsInEager(self.strides)  # the tracer calls this more than once
            recipes = Recipes()
            with (
                _reparametrize_module(self.call.model, weights, tie_weights=True, stack_weights=True),
                self.eager,
                encoders_as_in_eager(self.eager, self.trace),
            ):
                outputs = self.call(values[: len(self.call.leaves)], self.trace, self.watching(layout, recipes))
            if not all(isinstance(each, torch.Tensor) for each in outputs):
                raise NotCapturable("it returns a number that is known only at run time")
            self.followers = followers(outputs, recipes.forms)
            outputs = self.results_of(self.without_logits(outputs, values, recipes), values)
            self.written = [at for at, each in enumerate(values) if torch._functionalize_has_data_mutation(each.elem)]  # type: ignore[attr-defined]
            self.tracked = [at for at, each in enumerate(values) if each.requires_grad]
            self.needs_gradient = [each.requires_grad for each in outputs]
            self.reached = [inputs_reached(each, values) for each in outputs]
            self.own_leaves = {at for at, each in enumerate(outputs) if _has_other_leaf(each, values)}
            if any(values[at].requires_grad for at in self.written):
                raise NotCapturable("it changes a tensor in place that needs a gradient")
            if not any(self.needs_gradient):
                raise NotCapturable("nothing that it returns has a gradient")
            shares = self.inputs or any(each.view for each in self.placements.values())
            if getattr(layout, "convolves", False) and not shares and not self.eager.reads_layouts:
                raise _Convolves
            return [each.clone() for each in outputs]  # the tracer treats a result that shares memory apart

        def cut(joint: fx.GraphModule, inputs: Any, **options: Any) -> Any:
            self.tokens = sum(not node.name.startswith("tangents") for node in joint.graph.find_nodes(op="placeholder"))
            self.tokens -= len(self.call.leaves) + len(self.weights)
            if options["num_fwd_outputs"] != self.tokens + len(self.written) + len(self.needs_gradient):
                raise NotCapturable("it has an effect that cannot be traced")
            drop_causal_masks(joint.graph)
            cut_with_gradients(joint)
            results = options["num_fwd_outputs"]
            options["num_fwd_outputs"] += spare_logits(joint, results, logits_are_lazy())
            save_narrow(joint.graph)
            with recomputing_inputs(joint.graph):
                self.forward, self.backward = min_cut_rematerialization_partition(joint, inputs, **options)
            given: Any = (output := self.forward.graph.output_node()).args[0]
            output.args = ((*given[:results], *given[options["num_fwd_outputs"] :]),)
            delay_weight_gradients(self.backward.graph)
            scale_late(self.backward.graph)
            raise _Traced

        with tracing(), torch.enable_grad(), self.call.observer.observing_gradients(), contextlib.suppress(_Traced):
            examples = self.examples()
            aot_function(flat, lambda graph, _: graph, partition_fn=cut, decompositions=_decompositions())(*examples)
            raise NotCapturable("nothing that it returns has a gradient")

    @contextlib.contextmanager
    def watching(self, layout: Any, recipes: Recipes) -> Iterator[None]:
        """Libraries leave out their checks of values when they think that they are being compiled."""
        noting = recipes if logits_are_lazy() else contextlib.nullcontext()
        with layout, noting, mock.patch("torch.compiler._is_compiling_flag", True):
            yield

    def examples(self) -> list[torch.Tensor]:
        mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(duck_shape=False))

        def stand_in(leaf: Leaf) -> torch.Tensor:
            spec = leaf.spec
            with FakeTensorMode():
                like = torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=spec.device)
            dims = [DimDynamic.DYNAMIC if dim in leaf.varying else DimDynamic.STATIC for dim in range(like.dim())]
            context: Any = StatelessSymbolicContext(dynamic_sizes=dims)
            return mode.from_tensor(like.requires_grad_(leaf.is_trained), symbolic_context=context)

        weights = (mode.from_tensor(each, static_shapes=True) for each in self.weights.values())
        return [*map(stand_in, self.call.leaves.values()), *weights]

    def regions(self, device: torch.device, path: str) -> list[Region]:
        refuse_writes_through_unfold(self.forward.graph)
        untraceable.restore(self.forward.graph)
        lookups.release(self.backward.graph)
        untraceable.restore(self.backward.graph)
        without_tokens(self.forward.graph)
        nodes, count = self.forward.graph.find_nodes(op="placeholder")[self.tokens :], len(self.call.leaves)
        stored = dict(zip(nodes[count:], self.weights.values(), strict=True)) | _constants(self.forward)
        operands = Operands(self.call, self.forward.graph, nodes[:count], stored, device)
        given: Sequence[fx.Node] = list(self.forward.graph.output_node().args[0])  # type: ignore[arg-type]
        graph, size_facts = operands.lower()  # which replaces some of those
        inputs, results = [operands.inputs[node] for node in nodes], len(self.needs_gradient)
        written, first_result = graph.outputs[self.tokens :], self.tokens + len(self.written)
        graph.updates = {inputs[at]: value for at, value in zip(self.written, written, strict=False)}
        outputs = graph.outputs[first_result:]
        traced = given[first_result + results :]
        saved = {node.name: value for node, value in zip(traced, outputs[results:], strict=True) if _is_tensor(node)}
        differentiable = tuple(at for at, needs in enumerate(self.needs_gradient) if needs)
        second, sets = self.second_region(operands, list(saved), len(differentiable), path)
        gradients = second.graph.outputs
        second.graph.outputs = [each for each in gradients if each is not None]
        graph.outputs = [*outputs[:results], *(_kept_from(graph.updates, each) for each in saved.values())]
        trained = tuple(node for node, gradient in zip(inputs, gradients, strict=True) if gradient is not None)
        first = operands.region(path, graph, size_facts, self.trace, {})
        pinned = (None if at is None else first.sources[inputs[at]] for at in self.offsets)
        first.guards.facts += self.eager.conditions(pinned, bool(graph.updates))
        places = [at for at, gradient in enumerate(gradients) if gradient is not None]
        through = tuple(tuple(at for at in differentiable if place in self.reached[at]) for place in places)
        through = () if not differentiable[1:] and all(through) else through
        tracked = frozenset(inputs[at] for at in self.tracked)
        returned = self.place_results(graph, inputs, operands.sizes)
        flagged = tuple(tuple(differentiable[at] for at in each) for each in sets)
        lazy = tuple(LazyLogits(*each, tuple(inputs[at] for at in weights)) for *each, weights in self.lazy)  # type: ignore[call-arg, arg-type]
        link = Gradients(results, differentiable, trained, through, tracked, returned, flagged, lazy, self.chain())
        roots = {at: tuple(inputs[x] for x in sorted(self.reached[at])) for at in set(differentiable) - self.own_leaves}
        link = replace(link, roots=roots, selections=self.trace.selections or {})
        return [replace(first, gradients=link), second]

    def chain(self) -> tuple[tuple[int, int, tuple[int, ...]], ...]:
        """Autograd itself sees how a view follows from its result."""
        places = {at: self.results.index(self.owners[at]) for at in self.followers if self.owners[at] in self.results}
        later = {at: {places[x] for x in self.followers[at] if x in places} - {own} for at, own in places.items()}
        reached = set().union(*later.values())
        return tuple((at, own, tuple(sorted(later[at]))) for at, own in places.items() if later[at] or own in reached)

    def place_results(self, graph: Graph, inputs: Sequence[Input], sizes: Sizes) -> tuple[Any, ...]:
        """Gives the graph its placements, and returns how the outputs are made from its results and inputs."""
        placements = in_sizes(self.placements, sizes)
        if len(placements) != len(self.placements):
            raise NotCapturable("it returns a view whose place cannot be read off its arguments")
        places = {owner: at for at, owner in enumerate(self.results)}
        graph.placements = {places[x.owner]: replace(x, view=None) for x in placements.values() if x.owner in places}
        wholes: dict[int, int | Input] = {**places, **{owner: inputs[at] for owner, at in self.inputs.items()}}
        views = {at: each.view for at, each in placements.items()}
        return tuple((wholes[owner], views.get(at)) for at, owner in enumerate(self.owners))

    def second_region(
        self, first: Operands, saved: list[str], upstream: int, path: str
    ) -> tuple[Region, list[tuple[int, ...]]]:
        """Also the sets of upstream gradients for which it takes a flag."""
        graph = self.backward.graph
        operands = Operands(self.call, graph, [], _constants(self.backward), first.device)
        operands.sizes = first.sizes
        nodes = {node.name: node for node in graph.find_nodes(op="placeholder") if _is_tensor(node)}
        given = [*(nodes.pop(name) for name in saved), *nodes.values()]
        if len(nodes) != upstream or any(isinstance(each, str) for each in operands.sources.values()):
            raise NotCapturable("its gradient reads a tensor that is not one of its weights")
        flags, sets = skip_unused(graph, list(nodes.values()))
        for at, node in enumerate([*given, flags] if flags else given):
            name = node.name if at < len(saved) or node is flags else "gradient"
            operands.add(node, name, f"args[{at}]", operands.spec_of(node))
        lowered, sizes = operands.lower()[0], first.sizes.sources
        region = Region(
            path,
            lowered,
            operands.sources,
            operands.specs,
            [],
            Guards(),
            "",
            {},
            True,
            sizes=sizes,
            is_backward=True,
            traced=graph,
        )
        return region, sets


def _has_other_leaf(result: torch.Tensor, inputs: Sequence[torch.Tensor]) -> bool:
    leaves = (
        [node.variable for node in autograd_nodes(result) if hasattr(node, "variable")] if result.grad_fn else [result]
    )
    return not set(map(id, leaves)) <= set(map(id, inputs))


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _constants(module: fx.GraphModule) -> dict[fx.Node, torch.Tensor]:
    found = {node: getattr(module, str(node.target)) for node in module.graph.nodes if node.op == "get_attr"}
    if not all(isinstance(each, torch.Tensor) and not each.requires_grad for each in found.values()):
        raise NotCapturable("it trains a tensor that is not one of its parameters, or holds a control-flow op")
    return found


def _kept_from(updates: Any, value: Node) -> Node:
    """A saved tensor must not change with an input that is updated."""
    source = getattr(value, "source", value)
    return build.copy(value) if {value, source} & {*updates, *updates.values()} else value
