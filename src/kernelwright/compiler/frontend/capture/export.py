"""torch.export, set up to give a functional graph in which Python numbers stay arguments."""

import contextlib
import functools
import gc
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch._decomp import get_decompositions
from torch._subclasses import FakeTensorMode

from kernelwright.compiler.frontend.arguments import Leaf
from kernelwright.compiler.frontend.capture import recurrent, untraceable
from kernelwright.compiler.frontend.capture.blocks import Folding
from kernelwright.compiler.frontend.capture.eager import AsInEager, refuse_writes_through_unfold
from kernelwright.compiler.frontend.capture.effect_tokens import without_tokens
from kernelwright.compiler.frontend.capture.encoder import encoders_as_in_eager
from kernelwright.compiler.frontend.capture.flat import FlatCall, tracing
from kernelwright.compiler.frontend.capture.strides import EagerStrides
from kernelwright.compiler.frontend.capture.watch import Trace, watching
from kernelwright.compiler.frontend.guards import NotCapturable
from kernelwright.compiler.ir.graph import Placement

aten = torch.ops.aten

# Composite ops that stay whole: library calls, and ops that have a lowering of their own.
WHOLE = """linear matmul bilinear einsum tensordot conv1d conv2d conv3d conv_transpose1d conv_transpose2d
conv_transpose3d scaled_dot_product_attention lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
cdist stft istft embedding_bag grid_sampler ctc_loss rms_norm log_sigmoid fft_fft fft_ifft fft_rfft fft_irfft fft_fft2
fft_ifft2 fft_rfft2 fft_irfft2 fft_fftn fft_ifftn fft_rfftn fft_irfftn upsample_nearest1d upsample_nearest2d
upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d
upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d"""
# Ops for which PyTorch's own decomposition ends in ops that we lower.
DECOMPOSED = """pixel_shuffle pixel_unshuffle channel_shuffle linspace logit logaddexp nansum count_nonzero heaviside
soft_margin_loss linalg_cross rot90 diag_embed frac sinc deg2rad rad2deg isposinf isneginf special_entr special_xlog1py
_weight_norm_interface"""
# Functions whose name says less about an op than the op's own.
WRAPPERS = ("multi_head_attention_forward", "wrap_with_")


@functools.cache
def overloads(names: str) -> list[Any]:
    packets = [getattr(aten, name) for name in names.split()]
    return [getattr(packet, overload) for packet in packets for overload in packet.overloads()]


def decompositions(more: str = "") -> dict[Any, Any]:
    """Of DECOMPOSED and the ops that `more` names."""

    def for_floats(decomposition: Any) -> Any:  # whole numbers would be cut off at other places than eager's
        return lambda *args, **kwargs: (
            decomposition(*args, **kwargs)
            if (kwargs.get("dtype") or torch.float32).is_floating_point
            else NotImplemented
        )

    table = get_decompositions(overloads(f"{DECOMPOSED} {more}"))
    return table | {op: for_floats(table[op]) for op in overloads("linspace") if op in table}


def _decomposed_by_blocks(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram | None:
    """None if its repeated blocks cannot be folded after all. That spoils it."""
    with Folding(program.graph) as folding:
        try:
            folding.fold()
            folding.unfold((program := _decomposed(program)).graph)
            return program
        except Exception:
            if folding.is_whole:
                raise
            return None


def _decomposed(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """Export keeps each composite op that it knows of and that the table lacks. Listing all 700 twice is slow."""
    from torch._export.utils import _is_preservable_cia_op  # it loads Dynamo, which a saved result does not need

    for node in program.graph.find_nodes(op="placeholder"):
        if any(each.target is aten.alias.default for each in node.users):  # see `tensor_uses.py`
            node.meta["val"].constant = None  # or the next trace would freeze numbers from it
    whole = {op for op in overloads(WHOLE) if _is_preservable_cia_op(op)}
    with mock.patch("torch.export.exported_program._collect_all_valid_cia_ops", lambda: whole):
        program = program.run_decompositions(decompositions())
    refuse_writes_through_unfold(program.graph)
    without_tokens(program.graph)
    recurrent.restore(program.graph)
    untraceable.restore(program.graph)
    return program


def _convolutions_laid_out_as_in_eager() -> Any:
    """Export turns cuDNN off, and no other GPU convolution gives a channels-last result."""
    select, is_enabled = torch._C._select_conv_backend, torch.backends.cudnn.enabled

    def with_cudnn(*args: Any, **kwargs: Any) -> Any:
        before = torch._C._get_cudnn_enabled()
        torch._C._set_cudnn_enabled(is_enabled)
        try:
            return select(*args, **kwargs)
        finally:
            torch._C._set_cudnn_enabled(before)

    return mock.patch.object(torch._C, "_select_conv_backend", with_cudnn)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """A trace keeps nearly all that it allocates, and collecting takes an eighth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.enable() if was_enabled else None


@dataclass
class Memory:
    """What a trace showed of memory. The graph returns the call's outputs, their bases, and `eager.offsets`."""

    eager: AsInEager = field(default_factory=lambda: AsInEager(EagerStrides()))
    outputs: int = 0
    placements: dict[int, Placement] = field(default_factory=dict)


class _Flat(nn.Module):
    def __init__(self, call: FlatCall, trace: Trace, memory: Memory) -> None:
        super().__init__()
        self.model = call.model
        self.call: Any = lambda leaves: _outputs(call, leaves, trace, memory)  # export would copy plain attributes

    def forward(self, *leaves: torch.Tensor) -> tuple[Any, ...]:
        return self.call(leaves)


def _outputs(call: FlatCall, leaves: Any, trace: Trace, memory: Memory) -> tuple[Any, ...]:
    with memory.eager, encoders_as_in_eager(memory.eager, trace):
        outputs = call(leaves, trace, watching(trace))
    if trace.enables_gradients and any(getattr(each, "grad_fn", None) for each in outputs):
        raise NotCapturable("it turns gradients on for its result")
    memory.outputs = len(outputs)
    outputs, memory.placements = memory.eager.aliasing.placements(outputs)
    return *outputs, *memory.eager.offsets


def export(call: FlatCall) -> tuple[torch.export.ExportedProgram, Trace, Memory]:
    def stand_in(leaf: Any) -> torch.Tensor:
        if not isinstance(leaf, Leaf):
            return torch.empty((), dtype=torch.float64 if isinstance(leaf, float) else torch.int64)
        return torch.empty_strided(leaf.spec.shape, leaf.spec.strides, dtype=leaf.spec.dtype, device=leaf.spec.device)

    with FakeTensorMode():
        examples = tuple(map(stand_in, call.leaves.values()))
    dims = tuple(dict.fromkeys(getattr(leaf, "varying", ()), torch.export.Dim.AUTO) for leaf in call.leaves.values())

    def traced(trace: Trace, folds: bool = True) -> tuple[torch.export.ExportedProgram, Trace, Memory]:
        shapes, flat = (dims,) if any(dims) else None, _Flat(call, trace, memory := Memory())
        program = torch.export.export(flat, examples, dynamic_shapes=shapes, strict=False)
        if made := _decomposed_by_blocks(program) if folds else _decomposed(program):
            return made, trace, memory
        return traced(Trace(fuse_attention=trace.fuse_attention), folds=False)

    with _without_collections(), tracing(), torch.no_grad(), _convolutions_laid_out_as_in_eager():
        program, trace, memory = traced(Trace())
        if trace.attends_twice and any(map(_is_attention_weights, program.graph.nodes)):
            program, trace, memory = traced(Trace(fuse_attention=False))
    for node in program.graph.nodes:
        if any(name in _written_as(node) for name in WRAPPERS):
            del node.meta["torch_fn"]
    return program, trace, memory


def _written_as(node: torch.fx.Node) -> str:
    return str(node.meta.get("torch_fn", ("", ""))[1])


def _is_attention_weights(node: torch.fx.Node) -> bool:
    return node.target is aten._softmax.default and WRAPPERS[0] in _written_as(node)
