"""What one traced call shows about the reference."""

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kernelwright.referee.calls import sparse
from kernelwright.referee.reference.modes import (
    COPIES,
    GATED,
    GATHERS,
    NEAR_ONE,
    OpMode,
    ranked_dim,
    rounds_to_whole,
    tensors_in,
)

ORDERING = {"sort", "topk", "kthvalue", "median", "nanmedian", "mode", "_unique2", "unique_dim", "searchsorted"}
STEPS = {"gt", "ge", "lt", "le", "eq", "ne", "sign", "sgn", "threshold", "hardshrink", "heaviside", "remainder", "fmod"}
STEPS |= {"round", "floor", "ceil", "trunc", "frac", "threshold_backward", "hardtanh_backward", "leaky_relu_backward"}
ACTIVATIONS = NEAR_ONE | GATED | {"relu", "leaky_relu", "hardtanh", "softshrink", "clamp", "masked_fill"} | STEPS
ACTIVATIONS -= {"_log_softmax", "logsumexp", "log_sigmoid_forward"}
"""Pointwise, though PyTorch does not tag all of their forms so."""
INDEX_PUTS, INDEXED_STORES = {"index_put", "index_put_impl", "put"}, {"index_copy", "scatter"}
INDEXED_SUMS = {"index_add", "scatter_add", "scatter_reduce", "index_reduce", "bincount", "embedding_dense_backward"}
LIBRARY_OPS = ("attention", "cudnn", "mkldnn", "miopen", "_fused", "_transformer")
HALF_TYPES = (torch.float16, torch.bfloat16)


@dataclass
class Traits:
    ops: list[str] = field(default_factory=list)
    flops: dict[str, int] = field(default_factory=dict)
    """Of matmuls, convolutions and attention, by the arithmetic that they may use."""
    bytes_read: dict[int, int] = field(default_factory=dict)
    """By the address of the storage."""
    terms: int = 1
    """A bound on the length of the longest sum."""
    serial_terms: int = 1
    """The same, counting the statistics that an op computes on the side, as a batch norm does."""
    random: bool = False
    tf32: bool = False
    half: bool = False
    float16: bool = False
    narrows_float64: bool = False
    orders: bool = False
    """It sorts, and the order of equal values is not defined."""
    ranks: bool = False
    """It takes the indices of largest or smallest values."""
    casts_to_integer: bool = False
    """Undefined for NaN and for values out of range."""
    makes_fp8: bool = False
    rounds: bool = False
    """It rounds to whole numbers, so values at a tie may go either way."""
    steps: bool = False
    """It has an op whose result jumps at a threshold."""
    pointwise: bool = True
    reinterprets: bool = False
    """It reads the bits of floats, or makes floats of bits."""
    builds_sparse: bool = False
    builds_nested: bool = False
    recomputes: bool = False
    """Its backward pass runs forward code again, as a checkpoint's does."""
    sums_by_index: bool = False
    stores_by_index: bool = False
    """Where an index repeats, it is then open which value stays."""
    reads_on_host: bool = False
    """Its control flow or its shapes may depend on values."""

    @property
    def jumps(self) -> bool:
        """A rounding can change some of its results by far more than a rounding."""
        pools = any(name.startswith("max_pool") and name.endswith("backward") for name in self.ops)
        return self.steps or self.ranks or self.rounds or pools

    @property
    def fused_attention(self) -> bool:
        """How far a NaN spreads through masked scores then depends on the library's block size."""
        return any(name.startswith(("_scaled_dot_product", "_safe_softmax")) for name in self.ops)

    @property
    def least_factor(self) -> float:
        """By which input elements can be scaled without leaving the domain. Factorisations are particular."""
        return 1 - 2.0**-16 if any("linalg" in name or "assert" in name for name in self.ops) else 0.75


def is_pointwise(name: str, op: Any) -> bool:
    return torch.Tag.pointwise in op.tags or name.removesuffix("_") in ACTIVATIONS


class Signature(OpMode):
    """The ops that compute, each with the real numbers that it is given."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[str, list[str]]] = []

    def on_op(self, name: str, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if not op.is_view and name not in COPIES and name != "clone":
            self.calls.append((name, [repr(each) for each in (*args, *kwargs.values()) if isinstance(each, float)]))
        return result

    def differs_from(self, wide: "Signature") -> bool:
        """Where a library has a fused op for one dtype alone, there is no telling, and they count as equal."""
        own_only = {name for name, _ in self.calls} - {name for name, _ in wide.calls}
        return self.calls != wide.calls and not any(word in name for name in own_only for word in LIBRARY_OPS)


class Tracer(OpMode):
    def __init__(self, tf32_ops: dict[str, tuple[int, ...]]) -> None:
        super().__init__()
        self.traits = Traits()
        self._tf32_ops = tf32_ops

    def on_op(self, name: str, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        traits = self.traits
        traits.ops.append(name)
        traits.makes_fp8 |= kwargs.get("dtype") == torch.float8_e4m3fn
        read = [
            tensor for tensor in tensors_in(args, kwargs) if tensor.layout == torch.strided and not tensor.is_nested
        ]
        results = tensors_in(result)
        made = [tensor for tensor in results if not tensor.is_nested]
        traits.reads_on_host |= bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags})
        traits.recomputes |= torch.is_grad_enabled() and torch._C._current_graph_task_id() != -1
        traits.rounds |= rounds_to_whole(name, args, kwargs)
        traits.builds_nested |= any(tensor.is_nested for tensor in results)
        traits.builds_sparse |= any(tensor.layout in sparse.LAYOUTS for tensor in made)
        if name == "view" and read and made:
            traits.reinterprets |= read[0].is_floating_point() != made[0].is_floating_point()
        if op.is_view or not read or not made:
            return result
        source, target = read[0], made[0]
        tf32 = name in self._tf32_ops and target.dtype == torch.float32
        traits.tf32 |= tf32
        traits.half |= target.dtype in HALF_TYPES
        traits.float16 |= torch.float16 in (source.dtype, target.dtype)
        traits.narrows_float64 |= source.dtype == torch.float64 and target.dtype == torch.float32
        traits.steps |= name.removesuffix("_") in STEPS and source.is_floating_point()
        traits.pointwise &= is_pointwise(name, op) or name in ("_to_copy", "copy_") or name.endswith("_like")
        traits.ranks |= ranked_dim(name, op, args, kwargs) is not None
        traits.orders |= name in ORDERING
        if (scatter := name.strip("_")) in INDEX_PUTS | INDEXED_SUMS | INDEXED_STORES:
            sums = scatter in INDEXED_SUMS or (scatter in INDEX_PUTS and any(args[3:4]))
            traits.sums_by_index |= sums
            traits.stores_by_index |= not sums and len(read) > 2
        traits.reads_on_host |= source.device != target.device
        if name == "_to_copy" and source.is_floating_point():
            traits.casts_to_integer |= not (target.is_floating_point() or target.is_complex())
        if not is_pointwise(name, op) and name not in COPIES and target.is_floating_point():
            longest = max(max((1, *tensor.shape)) for tensor in read)
            traits.terms = max(traits.terms, longest, source.numel() // max(1, target.numel()))
            fewest = min((each.numel() for each in made if each.numel()), default=1)
            traits.serial_terms = max(traits.serial_terms, traits.terms, source.numel() // fewest)
        stored = (sparse.parts_of(tensor) for tensor in tensors_in(args, kwargs) if tensor.layout in sparse.LAYOUTS)
        for tensor in itertools.chain(read, *stored):
            size = min(tensor.nbytes, target.numel() * tensor.element_size()) if name in GATHERS else tensor.nbytes
            address = tensor.untyped_storage().data_ptr()
            traits.bytes_read[address] = traits.bytes_read.get(address, 0) + size
        if flops := _flops(name, args, target):
            kind = "tf32" if tf32 else str(target.dtype).removeprefix("torch.")
            traits.flops[kind] = traits.flops.get(kind, 0) + flops
        return result


def _matmul_flops(left: Tensor, right: Tensor, result: Tensor) -> int:
    """A sparse operand counts for the share of its elements that it stores."""
    operands = (each for each in (left, right) if each.layout in sparse.LAYOUTS and each.numel())
    density = math.prod(sparse.parts_of(each)[-1].numel() / each.numel() for each in operands)
    return round(2 * result.numel() * left.shape[-1] * density)


def _flops(name: str, args: tuple[Any, ...], result: Tensor) -> int:
    if name in ("mm", "bmm", "mv", "dot"):
        return _matmul_flops(args[0], args[1], result)
    if name in ("addmm", "baddbmm", "addmv", "_sparse_addmm"):
        return _matmul_flops(args[1], args[2], result)
    if name == "convolution":
        transposed = args[6]
        return 2 * (args[0] if transposed else result).numel() * math.prod(args[1].shape[1:])
    if name == "convolution_backward":
        transposed, wanted = args[7], sum(args[10][:2])
        return 2 * wanted * args[1 if transposed else 0].numel() * math.prod(args[2].shape[1:])
    if name.startswith("_scaled_dot_product"):
        backward = name.endswith("backward")
        query, key, value = args[backward : backward + 3]
        scores = math.prod(query.shape[:-1]) * key.shape[-2]
        return 2 * scores * (query.shape[-1] + value.shape[-1]) * (1 + backward)
    if name in ("_cudnn_rnn", "mkldnn_rnn_layer"):
        matrices = [weight for weight in tensors_in(args[1 : 2 if name == "_cudnn_rnn" else 3]) if weight.dim() == 2]
        return 2 * math.prod(args[0].shape[:-1]) * sum(weight.numel() for weight in matrices)
    return 0
