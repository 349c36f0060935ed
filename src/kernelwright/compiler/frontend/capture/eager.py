"""Makes traced ops behave as in eager PyTorch: their strides, what they share, and the values that they refuse."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelwright.compiler.frontend.capture import lookups, quantiles, untraceable
from kernelwright.compiler.frontend.capture.aliasing import Aliasing
from kernelwright.compiler.frontend.capture.counts import Bounds
from kernelwright.compiler.frontend.capture.strides import EagerStrides, Layout, reach
from kernelwright.compiler.frontend.guards import NotCapturable
from kernelwright.compiler.frontend.symbolic_sizes import hint
from kernelwright.compiler.ir.index import dense_strides

DROPOUTS = "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout feature_dropout"

EXPANSIONS = ("expand", "expand_as", "broadcast_to", "broadcast_tensors", "meshgrid")
NORMS = (torch.norm, torch.Tensor.norm, torch.linalg.norm, torch.linalg.vector_norm)

# In-place ops whose functional form lays its result out as its first operand.
KEEP_LAYOUT = "add sub mul div iadd isub imul idiv itruediv relu clamp copy fill zero setitem".split()  # noqa: SIM905


def _tensors(value: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


class AsInEager(TorchFunctionMode):
    """One for each run of the traced code."""

    def __init__(self, strides: EagerStrides | None) -> None:
        super().__init__()
        self.aliasing, self.strides = Aliasing(), strides
        self.bounds = Bounds()
        self.offsets: dict[torch.Tensor, int] = {}
        """The inputs on whose storage offset the trace relies."""
        self.facts: list[str] = []
        """Other conditions for the guards."""
        self.reads_layouts = False
        """Whether values depend on how a tensor lies in memory."""
        self.reads_gaps = False
        """Whether it may read the memory between the elements of an input."""
        self.windows: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        """By id, each result of as_strided and the vector that it views."""
        self.expanded: dict[int, torch.Tensor] = {}
        """By id, each tensor that repeats elements of another, and its views."""
        self.substitutes: dict[Any, Callable[..., Any]] = {
            **dict.fromkeys([torch.as_strided, torch.Tensor.as_strided], self.as_strided),
            **dict.fromkeys([torch.as_strided_scatter, torch.Tensor.as_strided_scatter], self.as_strided_scatter),
            **dict.fromkeys([torch.as_strided_, torch.Tensor.as_strided_, torch.Tensor.set_], _refuse_restriding),
            torch.as_strided_copy: lambda *args, **kwargs: _contiguous_copy(self.as_strided(*args, **kwargs)),
            torch.Tensor.storage_offset: self.storage_offset,
            torch.Tensor.fill_diagonal_: _fill_diagonal,
            **dict.fromkeys([torch.unsafe_chunk, torch.Tensor.unsafe_chunk], torch.chunk),
            **dict.fromkeys([torch.unsafe_split, torch.Tensor.unsafe_split], torch.split),
            **{each: functools.partial(_norm, each) for each in NORMS},
            **untraceable.STAND_INS,
            **quantiles.STAND_INS,
            **dict.fromkeys([torch.bincount, torch.Tensor.bincount], self.bounds.bincount),
            F.one_hot: _one_hot,
            F.softshrink: _softshrink,
            torch.einsum: _einsum,
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and _is_idle_dropout(func, args, kwargs):
            return args[0]
        if args and id(args[0]) in self.windows and _writes(func):
            return self.write_window(func, *args, **kwargs)
        if id(args[0] if args and _writes(func) else kwargs.get("out")) in self.expanded:
            raise NotCapturable("it writes through expand")
        call = self.substitutes.get(func, func)
        if args and _writes(func) and func.__name__.strip("_") not in KEEP_LAYOUT and _is_reordered(args, kwargs):
            return _written_by_copy(call, *args, **kwargs)
        if isinstance(out := kwargs.get("out"), torch.Tensor) and Layout.of(out) and _is_reordered(args, kwargs):
            if (result := call(*args, **kwargs | {"out": out.new_empty(0)})).shape == out.shape:
                return out.copy_(result)
            raise NotCapturable("an op resizes its `out`")
        result, operands = call(*args, **kwargs), _tensors((args, kwargs))
        if getattr(func, "__name__", "") in EXPANSIONS and operands:
            result = self.expansion(operands, result)
        if lookups.may_raise(func, args):
            lookups.keep(args[0] if result is None else result)
        is_scatter = getattr(func, "__name__", "").endswith("_scatter") and torch.is_grad_enabled()
        if is_scatter and (layout := Layout.of(result)) and not layout.is_dense:
            raise NotCapturable(f"{func.__name__} keeps the gaps of its operand")
        if results := _tensors(result):
            if self.aliasing.note(operands, results):
                if any(id(each) in self.expanded for each in operands[:1]):
                    self.expanded |= {id(each): each for each in results}
                if self.strides and not _writes(func) and "as_strided" not in str(func):
                    self.strides.note_view(func, args, kwargs, result)
            elif self.strides and "as_strided" not in str(func):
                result = self.strides.corrected(func, args, kwargs, result)
                self.aliasing.note(operands, _tensors(result))
            self.bounds.note(func, args, kwargs, result)
        return result

    def expansion(self, operands: Sequence[torch.Tensor], result: Any) -> Any:
        """The tracer makes a write through one a sum of differences, which rounds, and makes NaN of an infinity."""
        made = []
        for source, each in zip(operands, _tensors(result), strict=False):
            if each is source or hint(each.numel()) == hint(source.numel()) is not None:
                each = source if each is source else source.view(each.shape)
            else:
                self.expanded[id(each)] = each
            made.append(each)
        return made[0] if isinstance(result, torch.Tensor) else type(result)(made)

    def conditions(self, sources: Iterable[Any], updates_inputs: bool) -> list[str]:
        """For the guards. `sources` has the expression for each of `offsets`, unless it is a literal."""
        if self.reads_gaps and updates_inputs:
            raise NotCapturable("it changes an input in place, and as_strided reads memory outside an input")
        pairs = zip(sources, self.offsets.values(), strict=True)
        return [
            *dict.fromkeys(self.facts),
            *(f"{at}.storage_offset() == {n}" for at, n in pairs if isinstance(at, str)),
        ]

    def storage_offset(self, tensor: torch.Tensor) -> Any:
        if (base := self.aliasing.base(tensor)).is_input:
            self.offsets[base.tensor] = int(base.tensor.storage_offset())
        return tensor.storage_offset()

    def start_in(self, whole: torch.Tensor, x: torch.Tensor, size: Any, stride: Any, offset: Any) -> Any:
        """Where a window on the memory of `x` starts in `whole`. None unless that has all of its elements."""
        self.reads_layouts = True
        if offset is not None:
            self.storage_offset(x)
        start = (x.storage_offset() if offset is None else offset) - whole.storage_offset()
        layout, first, length = Layout.of(whole), hint(start), hint(reach(size, stride))
        is_known = layout and layout.is_dense and layout.dtype == x.dtype and None not in (first, length)
        return start if layout and is_known and 0 <= first <= layout.numel - length else None

    def as_strided(self, input: torch.Tensor, size: Any, stride: Any, storage_offset: Any = None) -> torch.Tensor:
        """Of a vector, so that it means the same wherever and however the kernels lay the operand out."""
        base = self.aliasing.base(input)
        if 0 in map(hint, size):
            return input.new_empty_strided(size, stride)
        for whole in (input, base.tensor):
            if (start := self.start_in(whole, input, size, stride, storage_offset)) is not None:
                vector = _stretch(whole if input.requires_grad else whole.detach(), start, reach(size, stride))
                window = vector.as_strided(size, stride)
                self.windows[id(window)] = window, vector
                return window
        if not base.is_input:
            raise NotCapturable("as_strided reads memory outside a tensor")
        self.reads_gaps = True
        return input.as_strided(size, stride, storage_offset)

    def as_strided_scatter(
        self, input: torch.Tensor, src: torch.Tensor, size: Any, stride: Any, storage_offset: Any = None
    ) -> torch.Tensor:
        if input.requires_grad and torch.is_grad_enabled():
            raise NotCapturable("PyTorch has a gradient of its own for as_strided_scatter")
        if (start := self.start_in(input, input, size, stride, storage_offset)) is None:
            raise NotCapturable("as_strided_scatter writes memory outside a tensor")
        _scatter(_stretch(result := input.clone(), start, reach(size, stride)), src, size, stride)
        return result

    def write_window(self, func: Any, window: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        """The tracer refuses to write through as_strided of a view."""
        if (layout := Layout.of(window)) and layout.may_overlap:
            raise NotCapturable("it writes through an as_strided view whose elements may overlap")
        self.substitutes.get(func, func)(new := window.clone(), *args, **kwargs)
        _scatter(self.windows[id(window)][1], new, window.shape, window.stride())
        return window


def _stretch(whole: torch.Tensor, start: Any, length: Any) -> torch.Tensor:
    layout = Layout.of(whole)
    assert layout
    return whole.permute(layout.order).view(-1).narrow(0, start, length)


def _scatter(vector: torch.Tensor, values: torch.Tensor, size: Sequence[Any], stride: Sequence[Any]) -> None:
    """The gradient that as_strided_scatter gives its first operand is not that of a write, so `where` routes it."""
    if not (vector.requires_grad and torch.is_grad_enabled()):
        vector.copy_(torch.as_strided_scatter(vector, values, size, stride))
        return
    is_written = torch.zeros_like(vector, dtype=torch.bool)
    is_written = torch.as_strided_scatter(is_written, is_written.new_ones(size), size, stride)
    vector.copy_(torch.where(is_written, torch.as_strided_scatter(vector.detach(), values, size, stride), vector))


def _writes(func: Any) -> bool:
    """Whether it changes the values of its first operand."""
    name = getattr(func, "__name__", "")
    if name.startswith("__"):
        return name == "__setitem__" or (
            name.startswith("__i") and name not in ("__int__", "__index__", "__invert__", "__iter__")
        )
    packet: Any = getattr(torch.ops.aten, name, None) if name.endswith("_") else None
    return bool(packet) and not any(torch.Tag.inplace_view in getattr(packet, x).tags for x in packet.overloads())


def _is_reordered(*operands: Any) -> bool:
    return any(
        layout and layout.strides != dense_strides(layout.shape) for layout in map(Layout.of, _tensors(operands))
    )


def _written_by_copy(func: Any, target: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """The tracer makes an in-place op functional, and would give the target the strides of that op's result."""
    func(new := target.clone(), *args, **kwargs)
    return target.copy_(new)


def refuse_writes_through_unfold(graph: fx.Graph) -> None:
    """The tracer would leave zeros in all that lies between the windows."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.unfold_backward.default):
        if hint(node.all_input_nodes[0].meta["val"].numel()) < hint(node.meta["val"].numel()):
            raise NotCapturable("it writes through unfold")


def _contiguous_copy(x: torch.Tensor) -> torch.Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _refuse_restriding(*args: Any, **kwargs: Any) -> None:
    raise NotCapturable("it points a tensor at other memory, with set_ or as_strided_")


def _is_idle_dropout(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """That returns its very input, where a traced one returns a copy."""
    name = getattr(func, "__name__", "")
    if "dropout" not in name or name not in DROPOUTS.split() or func not in (getattr(x, name, 0) for x in (F, torch)):
        return False
    given = dict(zip(("input", "p", "training"), args, strict=False)) | kwargs
    is_off = not given.get("training", given.get("train", True))
    return isinstance(given.get("p"), int | float) and 0 <= given["p"] <= 1 and (is_off or given["p"] == 0)


def _fill_diagonal(x: torch.Tensor, fill_value: Any, wrap: bool = False) -> torch.Tensor:
    """PyTorch's own goes through as_strided, with the storage offset as a constant."""
    if wrap and not x.is_contiguous():
        raise NotCapturable("fill_diagonal_ wraps round a tensor that is not contiguous")
    first, *others = (
        torch.arange(size, device=x.device).view(-1, *[1] * (x.dim() - 1 - dim)) for dim, size in enumerate(x.shape)
    )
    on_diagonal = (first % (x.shape[1] + 1) if wrap and x.dim() == 2 else first) == others[0]
    for index in others[1:]:
        on_diagonal = on_diagonal & (first == index)
    return x.masked_fill_(on_diagonal, fill_value)


def _einsum(equation: str, *operands: Any) -> torch.Tensor:
    """One that sums nothing is a view of its one operand, which the tracer would not know."""
    result, (x, *others) = torch.einsum(equation, *operands), _tensors(operands)
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    unnamed = "".join(chr(256 + at) for at in range(x.dim() - len(given.replace("...", ""))))
    wanted = wanted if arrow else "..." + "".join(sorted(set(given) - {"."}))
    given, wanted = given.replace("...", unnamed), wanted.replace("...", unnamed)
    if others or result.dim() < len(set(given)):
        return result
    while repeated := [each for each in given if given.count(each) > 1]:
        first, last = given.index(repeated[0]), given.rindex(repeated[0])
        x, given = x.diagonal(0, first, last), given[:first] + given[first + 1 : last] + given[last + 1 :] + repeated[0]
    return x.permute([given.index(each) for each in wanted])


def _softshrink(input: torch.Tensor, lambd: Any = 0.5) -> torch.Tensor:
    """The traced one multiplies the gradient by zero where eager's drops it, which differs for an infinity."""
    result = F.softshrink(input, lambd)
    if not result.requires_grad:
        return result
    return torch.where(input.abs() <= lambd, result.detach(), input - input.detach().sign() * lambd)


def _norm(func: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Traced under torch 2.11, it keeps a dimension of size 1 that is counted from the end."""
    rank = _tensors((args, kwargs))[0].dim()

    def from_start(dim: Any) -> Any:
        return tree_map_only(int, lambda at: at + rank if -rank <= at < 0 else at, dim)

    if "dim" in kwargs:
        kwargs["dim"] = from_start(kwargs["dim"])
    return func(*args[:2], *from_start(args[2:3]), *args[3:], **kwargs)


def _one_hot(input: torch.Tensor, num_classes: Any = -1) -> torch.Tensor:
    """A traced one gives a row of zeros for a class that does not exist."""
    result = F.one_hot(input, num_classes)
    exists = (input >= 0) & (input < result.shape[-1])
    torch._assert_async(exists.all(), "Class values must be non-negative and smaller than num_classes.")
    return result
