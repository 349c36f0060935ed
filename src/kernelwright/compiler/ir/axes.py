"""Reshaping a kernel's axes without changing what it computes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kernelwright.compiler.ir.index import Axis, Digit, Expr, Lookup, atom_axes, dense_strides, expr, ravel, unravel
from kernelwright.compiler.ir.kernel import Kernel, wide
from kernelwright.compiler.ir.sizes import common_factor, divides, size_hint, varies
from kernelwright.compiler.ir.values import Rewriter


def _indices(kernel: Kernel) -> Iterator[Expr]:
    yield from (index for value in kernel.values for index in value.indices)
    yield from (store.offset for store in kernel.stores)


def _next_cut(kernel: Kernel, among: Sequence[Axis]) -> tuple[Axis, int] | None:
    """An axis, and a size to cut it at, that takes a division out of some index."""
    for digit in (atom for index in _indices(kernel) for atom in index.atoms() if isinstance(atom, Digit)):
        for axis, factor in digit.inner.terms:
            for boundary in (digit.divisor, digit.divisor * (digit.modulus or 1)):
                size = boundary // common_factor(boundary, factor)
                if (
                    isinstance(axis, Axis)
                    and axis in among
                    and size not in (1, axis.extent)
                    and divides(size, axis.extent)
                ):
                    return axis, size
    return None


def reshaped(kernel: Kernel, old: Sequence[Axis], new: Sequence[Axis]) -> Kernel:
    """Put `new` in the place of the adjacent axes `old`, which span the same positions in the same order."""
    flat = ravel([expr(axis) for axis in new], dense_strides([axis.extent for axis in new]))
    mapping = dict(zip(old, unravel(flat, [axis.extent for axis in old]), strict=True))

    def swap(axes: Sequence[Axis]) -> list[Axis]:
        return [each for axis in axes for each in (new if axis == old[0] else [axis] * (axis not in old))]

    return kernel.rewritten(Rewriter(mapping), swap(kernel.outer), swap(kernel.inner))


def unflatten(kernel: Kernel, outer: bool = True) -> Kernel:
    """Cut flat axes until addresses need no division. Inner axes end in the order of memory."""
    while cut := _next_cut(kernel, (*(kernel.outer if outer else ()), *(() if kernel.scans else kernel.inner))):
        axis, size = cut
        kernel = reshaped(kernel, [axis], [Axis(f"{axis.name}0", axis.extent // size), Axis(f"{axis.name}1", size)])
    inner = sorted(kernel.inner, key=lambda axis: (-_typical_stride(kernel, axis), axis.name))
    return _renamed(replace(kernel, inner=tuple(inner)))


def _renamed(kernel: Kernel) -> Kernel:
    """Number the parts of each flat axis in order."""
    new: dict[Axis, Axis] = {}
    for axes in (kernel.outer, kernel.inner):
        for stem in {axis.name.rstrip("0123456789") for axis in axes}:
            parts = [axis for axis in axes if axis.name.rstrip("0123456789") == stem]
            new |= {axis: Axis(f"{stem}{at}" if len(parts) > 1 else stem, axis.extent) for at, axis in enumerate(parts)}
    rewriter = Rewriter({old: expr(axis) for old, axis in new.items()})
    return kernel.rewritten(rewriter, [new[axis] for axis in kernel.outer], [new[axis] for axis in kernel.inner])


def step_of(offset: Expr, axis: Axis) -> int:
    """Roughly how far an address moves along `axis`; 0 if it stays."""
    return min((abs(size_hint(factor)) for atom, factor in offset.terms if axis in atom_axes(atom)), default=0)


def known_step(offset: Expr, axis: Axis) -> int:
    """The same, without what comes from data."""
    return step_of(Expr(tuple(term for term in offset.terms if not isinstance(term[0], Lookup))), axis)


def _typical_stride(kernel: Kernel, axis: Axis) -> int:
    moving = [access for access in kernel.accesses if axis in access.offset.axes]
    return step_of(max(moving, key=lambda access: access.buffer.nbytes).offset, axis) if moving else 1 << 62


def contiguity(kernel: Kernel, axis: Axis) -> float:
    """How much of the kernel's traffic is adjacent along `axis`, where a stride of n counts 1/n."""
    total = 0.0
    for access in kernel.accesses:
        if step := known_step(access.offset, axis):
            total += math.prod(size_hint(each.extent) for each in access.offset.axes) / step
    return total


def unroll(kernel: Kernel, axis: Axis, copies: int, width: int = 1) -> Kernel:
    """Do `copies` neighbouring runs of `width` positions of an outer axis at once, sharing their loads.

    The last group moves back to end at the edge, so it may repeat some positions.
    """
    group = copies * width
    outer, lane = Axis(axis.name, -(-axis.extent // group)), Axis(f"{axis.name}_lane", width)
    start = (expr(outer) * group).capped(axis.extent - group) + expr(lane)
    rewriters = [Rewriter({axis: start + copy * width}) for copy in range(copies)]
    stores = tuple(store.rewritten(rewriter) for rewriter in rewriters for store in kernel.stores)
    axes = [each for old in kernel.outer for each in ((outer, lane) if old == axis else (old,))]
    return replace(kernel, outer=wide(axes), stores=stores)


def can_unroll(kernel: Kernel, axis: Axis, group: int) -> bool:
    return not varies(axis.extent) and group <= axis.extent and (axis.extent % group == 0 or not kernel.overwrites)
