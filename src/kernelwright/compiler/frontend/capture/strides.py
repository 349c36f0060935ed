"""The strides of an op's results in eager PyTorch. Its meta kernels, which tracing runs, often give others."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from kernelwright.compiler.frontend.symbolic_sizes import hint
from kernelwright.compiler.ir.index import dense_strides, is_dense, memory_order

MAX_ELEMENTS, SHRUNK_SIZE = 1 << 24, 8
"""Larger operands are tried with no dimension longer than the second."""
PACKAGES = ("torch", "torch._tensor", "torch.functional", "torch.nn.functional", "torch._ops.aten")
# A GPU asserts that these ops' indices agree with their sizes, which made-up ones do not.
UNSAFE = ("repeat_interleave", "segment_reduce", "ctc_loss", "embedding_bag")
# These choose an algorithm, and so a layout, by size.
SIZED = ("conv", "matmul", "linear", "einsum", "attention")
PLAIN = bool | int | float | complex | str | torch.dtype | torch.device | torch.layout | torch.memory_format | None


@dataclass(frozen=True)
class Layout:
    """Of a traced tensor, in the example."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout | None":
        """None unless it is strided, has elements, and has sizes that do not depend on data."""
        with torch._C.DisableTorchFunction():
            if tensor.layout != torch.strided or tensor.is_nested:
                return None
            shape, strides = tuple(map(hint, tensor.shape)), tuple(map(hint, tensor.stride()))
            if None in shape + strides or 0 in shape:
                return None
            return cls(shape, strides, tensor.dtype, tensor.device, tensor.requires_grad)

    @property
    def order(self) -> list[int]:
        return memory_order(self.strides)

    @property
    def is_dense(self) -> bool:
        return is_dense(self.shape, self.strides)

    @property
    def may_overlap(self) -> bool:
        dims = [(self.shape[dim], self.strides[dim]) for dim in self.order if self.shape[dim] > 1]
        return any(step <= sum((n - 1) * s for n, s in dims[at + 1 :]) for at, (_, step) in enumerate(dims))

    @property
    def is_integer(self) -> bool:
        return not (self.dtype.is_floating_point or self.dtype.is_complex or self.dtype == torch.bool)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def shrunk(self) -> "Layout":
        shape = tuple(min(size, SHRUNK_SIZE) for size in self.shape)
        packed = dense_strides([size + (size > 1 and not self.is_dense) for size in shape], self.order)
        strides = tuple(new if old else 0 for old, new in zip(self.strides, packed, strict=True))
        return Layout(shape, strides, self.dtype, self.device, self.requires_grad)

    def filled(self, integer: int) -> torch.Tensor:
        memory = torch.empty(reach(self.shape, self.strides), dtype=self.dtype, device=self.device)
        tensor = memory.fill_(integer if self.is_integer else 1).as_strided(self.shape, self.strides)
        return tensor.requires_grad_(self.requires_grad)


def reach(shape: Sequence[Any], strides: Sequence[Any]) -> Any:
    """The length of the memory from the first element to the last."""
    return 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))


def in_order(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """A copy whose dimensions lie in `order`, the slowest first."""
    back = sorted(range(len(order)), key=order.__getitem__)
    return tensor.permute(list(order)).clone(memory_format=torch.contiguous_format).permute(back)


class EagerStrides:
    """Runs an op for real, once for each layout of its operands. Make it before tracing changes the back ends."""

    def __init__(self) -> None:
        self.libraries = torch._C._get_cudnn_enabled(), torch._C._get_mkldnn_enabled()
        self.known: dict[str, list[Layout | None]] = {}
        self.unlike: dict[int, tuple[torch.Tensor, Layout, tuple[int, ...]]] = {}
        """By id, the images that have other strides in eager, in dimensions of size 1. Those decide memory formats."""

    def described(self, leaf: Any) -> Any:
        found = _described(leaf)
        _, traced, strides = self.unlike.get(id(leaf), (None, None, ()))
        return replace(found, strides=strides) if traced is not None and traced == found else found

    def note(self, tensor: Any, real: Layout | None) -> Any:
        if real and (traced := _ambiguous(tensor)) and traced.shape == real.shape and traced.strides != real.strides:
            pairs = zip(traced.shape, traced.strides, real.strides, strict=True)
            if all(size == 1 or ours == theirs for size, ours, theirs in pairs):
                self.unlike[id(tensor)] = tensor, traced, real.strides
        return tensor

    def note_view(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        if _ambiguous(result) and not any(result is each for each in args):
            leaves, tree = tree_flatten((args, kwargs))
            leaves = list(map(self.described, leaves))
            if _can_be_tried(func, leaves):
                leaves = [replace(x, device=torch.device("meta")) if isinstance(x, Layout) else x for x in leaves]
                self.note(result, next(iter(self.results(func, leaves, tree)), None))

    def results(self, func: Any, leaves: list[Any], tree: Any) -> list[Layout | None]:
        if (key := f"{func} {leaves} {tree}") not in self.known:
            self.known[key] = self.tried(func, leaves, tree)
        return self.known[key]

    def corrected(self, func: Any, args: Any, kwargs: Any, result: Any) -> Any:
        """`result` has no view of an operand. Contiguous operands give results on which the two agree."""
        leaves, tree = tree_flatten((args, kwargs))
        leaves = list(map(self.described, leaves))
        layouts = [each for each in leaves if isinstance(each, Layout)]
        if not _can_be_tried(func, leaves) or all(each.strides == dense_strides(each.shape) for each in layouts):
            return result
        if max(each.numel for each in layouts) > MAX_ELEMENTS:
            if any(word in func.__name__ for word in SIZED):
                return result
            leaves = [each.shrunk() if isinstance(each, Layout) else each for each in leaves]
        real = iter(self.results(func, leaves, tree))

        def laid_out(tensor: torch.Tensor) -> torch.Tensor:
            return self.note(_laid_out(tensor, layout := next(real, None)), layout)

        return tree_map(lambda x: laid_out(x) if isinstance(x, torch.Tensor) else x, result)

    def tried(self, func: Any, leaves: list[Any], tree: Any) -> list[Layout | None]:
        gpus = {each.device.index or 0 for each in leaves if isinstance(each, Layout) and each.device.type == "cuda"}
        has_integers = any(isinstance(each, Layout) and each.is_integer for each in leaves)

        def run(integer: int, **changes: Any) -> Any:
            filled = [replace(x, **changes).filled(integer) if isinstance(x, Layout) else x for x in leaves]
            args, kwargs = tree_unflatten(filled, tree)
            return func(*args, **kwargs)

        for integer in (0, 1):  # 0 is always an index, but no divisor or pivot
            with contextlib.suppress(Exception), self.untraced(), torch.random.fork_rng(gpus):
                if gpus and has_integers:  # a CPU raises where a GPU's assertion would end its context
                    run(integer, device=torch.device("cpu"))
                return [Layout.of(x) for x in tree_leaves(run(integer)) if isinstance(x, torch.Tensor)]
        return []

    @contextlib.contextmanager
    def untraced(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, is_enabled in zip(("cudnn", "mkldnn"), self.libraries, strict=True):
                enable = getattr(torch._C, f"_set_{name}_enabled")
                stack.callback(enable, getattr(torch._C, f"_get_{name}_enabled")())
                enable(is_enabled)
            stack.enter_context(torch._C.DisableTorchFunction())
            stack.enter_context(_disable_current_modes())
            stack.enter_context(no_python_dispatcher())
            yield


def _described(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return Layout.of(leaf) or NotImplemented
    if isinstance(leaf, torch.SymInt | torch.SymFloat):
        return 1 if leaf.node.hint is None else leaf.node.hint
    if isinstance(leaf, slice):
        return slice(*map(hint, (leaf.start, leaf.stop, leaf.step)))
    return leaf if isinstance(leaf, PLAIN | torch.Size) or leaf is ... else NotImplemented


def _ambiguous(value: Any) -> Layout | None:
    """Of a single image or volume, not in the usual order. Its first stride says whether it counts as channels-last."""
    layout = Layout.of(value) if isinstance(value, torch.Tensor) else None
    is_single = layout and len(layout.shape) in (4, 5) and layout.shape[0] == 1
    return layout if layout and is_single and layout.strides[1] == 1 < layout.shape[1] else None


def _can_be_tried(func: Any, leaves: list[Any]) -> bool:
    """Only PyTorch's own functions are known to have no other effect."""
    package = getattr(func, "__module__", None) or "torch"
    is_own = package in PACKAGES or package.startswith("torch._C")
    name = getattr(func, "__name__", "")
    return is_own and not any(word in name for word in UNSAFE) and all(each is not NotImplemented for each in leaves)


def _laid_out(tensor: torch.Tensor, real: Layout | None) -> torch.Tensor:
    traced = Layout.of(tensor)
    if not (traced and real and real.is_dense) or [n > 1 for n in traced.shape] != [n > 1 for n in real.shape]:
        return tensor
    pairs = zip(traced.shape, traced.strides, dense_strides(traced.shape, real.order), strict=True)
    return tensor if all(size == 1 or ours == theirs for size, ours, theirs in pairs) else in_order(tensor, real.order)
