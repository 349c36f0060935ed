"""A call and its gradients, as two regions. A minimum cut chooses what to save and what to compute again."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import fx, nn
from torch._decomp import decomposition_table, get_decompositions
from torch._functorch.aot_autograd import aot_function
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.nn.utils.stateless import _reparametrize_module
from torch.overrides import TorchFunctionMode

from kernelwright.compiler import build
from kernelwright.compiler.capture.arguments import Arguments, Leaf, leaves_of
from kernelwright.compiler.capture.export import DECOMPOSED, overloads
from kernelwright.compiler.capture.flat import FlatCall, tracing
from kernelwright.compiler.capture.operands import Operands
from kernelwright.compiler.capture.regions import Gradients, Region
from kernelwright.compiler.capture.survey import NotCapturable, Survey, survey
from kernelwright.compiler.capture.watch import Trace, noting_reads
from kernelwright.compiler.graph import Node, reachable

# Their decompositions scatter, or are slower than the library's kernels.
LIBRARY_GRADIENTS = ("convolution", "pool", "embedding", "upsample", "attention", "grid_sampler", "unfold", "pad")
ALSO_DECOMPOSED = "cudnn_batch_norm miopen_batch_norm _fused_rms_norm _safe_softmax log_sigmoid_forward"
ALSO_DECOMPOSED += " _log_softmax nll_loss_forward detach"  # so that a loss saves its logits, and no float32 copy


def capture_training(model: nn.Module, arguments: Arguments, device: torch.device, path: str = "") -> list[Region]:
    """Raises NotCapturable."""
    tensors = {at: leaf for at, leaf in leaves_of(arguments)[0].items() if isinstance(leaf, Leaf)}
    call = FlatCall(model, arguments, tensors, survey(model))
    joint = _Joint(call)
    try:
        joint.trace_with(layout := _ChannelsLast())
    except NotCapturable:
        if not layout.applied:
            raise
        (joint := _Joint(call)).trace_with(contextlib.nullcontext())
    return joint.regions(device, path)


@functools.cache
def _decompositions() -> dict[Any, Any]:
    def is_wanted(op: Any) -> bool:
        return "backward" in op.__name__ and not any(word in op.__name__ for word in LIBRARY_GRADIENTS)

    named = get_decompositions(overloads(f"{DECOMPOSED} {ALSO_DECOMPOSED}"))
    return {op: function for op, function in decomposition_table.items() if is_wanted(op)} | named


class _ChannelsLast(TorchFunctionMode):
    """Libraries convolve faster so, and what is saved for the gradients then needs no conversion either."""

    applied = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.conv2d and len(args) > 1 and args[0].dim() == 4 and args[0].dtype != torch.float64:
            self.applied = True
            args = (*(each.contiguous(memory_format=torch.channels_last) for each in args[:2]), *args[2:])
        return func(*args, **(kwargs or {}))


class _Traced(BaseException):
    """Ends the trace once the graph has been cut in two."""


class _Joint:
    forward: fx.GraphModule
    backward: fx.GraphModule

    def __init__(self, call: FlatCall) -> None:
        self.call, self.trace = call, Trace(follows_grad_mode=True)
        self.weights = {**dict(call.model.named_parameters()), **dict(call.model.named_buffers())}
        self.written: list[int] = []
        self.tracked: list[int] = []
        self.needs_gradient: list[bool] = []

    def trace_with(self, layout: Any) -> None:
        def flat(*values: Any) -> list[torch.Tensor]:
            weights = dict(zip(self.weights, values[len(self.call.leaves) :], strict=True))
            with _reparametrize_module(self.call.model, weights, tie_weights=True):
                outputs = self.call(values[: len(self.call.leaves)], self.trace, self.watching(layout))
            if not all(isinstance(each, torch.Tensor) for each in outputs):
                raise NotCapturable("it returns a number that is known only at run time")
            self.written = [at for at, each in enumerate(values) if torch._functionalize_has_data_mutation(each.elem)]  # type: ignore[attr-defined]
            self.tracked = [at for at, each in enumerate(values) if each.requires_grad]
            self.needs_gradient = [each.requires_grad for each in outputs]
            if any(values[at].requires_grad for at in self.written):
                raise NotCapturable("it changes a tensor in place that needs a gradient")
            if not any(self.needs_gradient):
                raise NotCapturable("nothing that it returns has a gradient")
            turned = getattr(layout, "applied", False) and all(x.is_contiguous() for x in values if x.dim() == 4)
            # Copies, since the tracer treats a result that shares memory with anything apart.
            return [
                x.clone(memory_format=torch.contiguous_format if turned else torch.preserve_format) for x in outputs
            ]

        def cut(joint: fx.GraphModule, inputs: Any, **options: Any) -> Any:
            if options["num_fwd_outputs"] != len(self.written) + len(self.needs_gradient):
                raise NotCapturable("it has an effect that cannot be traced")
            self.forward, self.backward = min_cut_rematerialization_partition(joint, inputs, **options)
            raise _Traced

        with tracing(), torch.enable_grad(), contextlib.suppress(_Traced):
            examples = self.examples()
            aot_function(flat, lambda graph, _: graph, partition_fn=cut, decompositions=_decompositions())(*examples)
            raise NotCapturable("nothing that it returns has a gradient")

    @contextlib.contextmanager
    def watching(self, layout: Any) -> Iterator[None]:
        """Libraries leave out their checks of values when they think that they are being compiled."""
        with noting_reads(self.trace, self.call.survey), layout, mock.patch("torch.compiler._is_compiling_flag", True):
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
        nodes, count = self.forward.graph.find_nodes(op="placeholder"), len(self.call.leaves)
        stored = dict(zip(nodes[count:], self.weights.values(), strict=True)) | _constants(self.forward)
        operands = Operands(self.call, self.forward.graph, nodes[:count], stored, device)
        graph, size_facts = operands.lower()
        inputs, results = [operands.inputs[node] for node in nodes], len(self.needs_gradient)
        graph.updates = {inputs[at]: value for at, value in zip(self.written, graph.outputs, strict=False)}
        outputs = graph.outputs[len(self.written) :]
        traced: Sequence[fx.Node] = self.forward.graph.output_node().args[0][len(self.written) + results :]  # type: ignore[index, assignment]
        saved = {node.name: value for node, value in zip(traced, outputs[results:], strict=True) if _is_tensor(node)}
        differentiable = tuple(at for at, needs in enumerate(self.needs_gradient) if needs)
        second = self.second_region(operands, list(saved), len(differentiable), path)
        gradients = second.graph.outputs
        second.graph.outputs = [each for each in gradients if each is not None]
        graph.outputs = [*outputs[:results], *(_kept_from(graph.updates, each) for each in saved.values())]
        trained = tuple(node for node, gradient in zip(inputs, gradients, strict=True) if gradient is not None)
        first = operands.region(path, graph, size_facts, self.trace)
        upstream = [node for node, source in second.sources.items() if isinstance(source, str)][len(saved) :]
        through = tuple(
            tuple(at for at, node in zip(differentiable, upstream, strict=True) if node in sources)
            for sources in (set(reachable([each])) for each in (second.graph.outputs if upstream[1:] else ()))
        )
        tracked = frozenset(inputs[at] for at in self.tracked)
        return [replace(first, gradients=Gradients(results, differentiable, trained, through, tracked)), second]

    def second_region(self, first: Operands, saved: list[str], upstream: int, path: str) -> Region:
        graph = self.backward.graph
        operands = Operands(replace(self.call, leaves={}), graph, [], _constants(self.backward), first.device)
        operands.sizes = first.sizes
        nodes = {node.name: node for node in graph.find_nodes(op="placeholder") if _is_tensor(node)}
        given = [*(nodes.pop(name) for name in saved), *nodes.values()]
        if len(nodes) != upstream or any(isinstance(each, str) for each in operands.sources.values()):
            raise NotCapturable("its gradient reads a tensor that is not one of its weights")
        for at, node in enumerate(given):
            operands.add(node, node.name if at < len(saved) else "gradient", f"args[{at}]", operands.spec_of(node))
        lowered, sizes = operands.lower()[0], first.sizes.sources
        return Region(
            path, lowered, operands.sources, operands.specs, [], Survey(), "", [], True, sizes=sizes, is_backward=True
        )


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
    return build.copy(value) if value in updates or source in updates else value
