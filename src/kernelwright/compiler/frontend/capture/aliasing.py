"""Which traced tensors share memory, and so where each result of a call must lie."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from kernelwright.compiler.frontend.capture.strides import Layout, reach
from kernelwright.compiler.frontend.symbolic_sizes import Sizes, hint
from kernelwright.compiler.ir.dtypes import SUPPORTED
from kernelwright.compiler.ir.graph import Placement, Strided


@dataclass(frozen=True, eq=False)
class Base:
    """The first tensor that was seen in some memory."""

    tensor: torch.Tensor
    is_input: bool


def _storage(tensor: torch.Tensor) -> int:
    has_one = tensor.layout == torch.strided and torch._C._has_storage(tensor)
    return tensor.untyped_storage()._cdata if has_one else id(tensor)


class Aliasing:
    def __init__(self) -> None:
        self.seen: dict[int, tuple[torch.Tensor, Base]] = {}

    def base(self, tensor: torch.Tensor) -> Base:
        if id(tensor) not in self.seen:
            with torch._C.DisableTorchFunction():
                viewed = self.seen.get(id(tensor._base))  # autograd makes views that no mode sees
            self.seen[id(tensor)] = tensor, viewed[1] if viewed else Base(tensor, is_input=True)
        return self.seen[id(tensor)][1]

    def note(self, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> bool:
        """Whether any of an op's results lies in an operand's memory."""
        with torch._C.DisableTorchFunction():
            bases = {_storage(each): self.base(each) for each in reversed(operands)}
            shares = any(_storage(each) in bases for each in results)
            for each in results:
                self.seen.setdefault(id(each), (each, bases.setdefault(_storage(each), Base(each, is_input=False))))
        return shares

    def placements(self, outputs: Sequence[Any]) -> tuple[list[Any], dict[int, Placement]]:
        """The outputs followed by the tensors that they view, and a placement for each output that can have one."""
        groups: dict[Base, dict[int, torch.Tensor]] = defaultdict(dict)
        for at, each in enumerate(outputs):
            if isinstance(each, torch.Tensor) and Layout.of(each):
                groups[self.base(each)][at] = each
        tensors, found = list(outputs), dict[int, Placement]()
        with torch._C.DisableTorchFunction():
            for base, members in groups.items():
                (at, first), *others = members.items()
                if not others and not base.is_input and (order := _own_order(first)) is not None:
                    found[at] = Placement(at, order)
                elif all(_is_plain_view(each, base) for each in members.values()):
                    owner = next((at for at, each in members.items() if each is base.tensor), len(tensors))
                    tensors[owner : owner + 1] = [base.tensor]
                    order = None if base.is_input else _own_order(base.tensor)
                    found |= {at: Placement(owner, order, _view(each, base.tensor)) for at, each in members.items()}
        return tensors, found


def _own_order(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """None unless a kernel could write it so."""
    layout = Layout.of(tensor)
    is_plain = layout and layout.is_dense and layout.dtype in SUPPORTED and not tensor.is_neg()
    return tuple(layout.order) if layout and is_plain else None


def _is_plain_view(tensor: torch.Tensor, base: Base) -> bool:
    """Whether `as_strided` of the base gives the same values and the same gradient."""
    whole, part = Layout.of(base.tensor), Layout.of(tensor)
    start = hint(tensor.storage_offset() - base.tensor.storage_offset())
    if not (whole and part) or start is None or not (base.is_input or _own_order(base.tensor) is not None):
        return False
    is_alike = len({(each.dtype, each.is_conj(), each.is_neg()) for each in (tensor, base.tensor)}) == 1
    is_inside = 0 <= start <= reach(whole.shape, whole.strides) - reach(part.shape, part.strides)
    if tensor is base.tensor or tensor.grad_fn is None:
        return is_alike and is_inside
    return is_alike and is_inside and not whole.may_overlap and _views(tensor, base)


def _views(tensor: torch.Tensor, base: Base) -> bool:
    """Whether autograd goes from the tensor to the base through no function of the user's."""
    node: Any = tensor.grad_fn
    ends = [base.tensor.grad_fn]
    if not base.is_input and tensor._base is not None and tensor._base is base.tensor._base:
        ends.append(tensor._base.grad_fn)  # after a write, autograd makes each view anew from their common root
    while not any(node is end for end in ends) and getattr(node, "variable", None) is not base.tensor:
        if node is None or not node.next_functions or isinstance(node, torch.autograd.function.BackwardCFunction):
            return False
        node = node.next_functions[0][0]
    return True


def _view(tensor: torch.Tensor, base: torch.Tensor) -> Strided | None:
    if tensor is base:
        return None
    ours, theirs = (each if each._base is None else each._base for each in (tensor, base))
    is_detached = tensor.grad_fn is None and (ours is not theirs or (base.requires_grad and torch.is_grad_enabled()))
    offset: Any = tensor.storage_offset() - base.storage_offset()
    return Strided(tuple(tensor.shape), tensor.stride(), offset, is_detached)


def in_sizes(placements: Mapping[int, Placement], sizes: Sizes) -> dict[int, Placement]:
    """With our sizes for PyTorch's. Outputs that share memory with one that has no such form are left out."""
    found, failed = dict(placements), set()
    for at, each in placements.items():
        if view := each.view:
            shape, strides, offset = sizes.all_of(view.shape), sizes.all_of(view.strides), sizes.of(view.offset)
            if shape is None or strides is None or offset is None:
                failed.add(each.owner)
            else:
                found[at] = replace(each, view=Strided(shape, strides, offset, view.is_detached))
    return {at: each for at, each in found.items() if each.owner not in failed}
