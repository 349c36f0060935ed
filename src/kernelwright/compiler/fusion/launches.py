"""Fewer launches for a step of decoding, where each costs as much as reading megabytes of weights."""

from collections.abc import Hashable, Sequence

import torch

from kernelwright.compiler.ir.kernel import Group, Kernel
from kernelwright.compiler.ir.program import Program, Step
from kernelwright.compiler.ir.sizes import size_hint, varies
from kernelwright.compiler.ir.values import Buffer, Checked, Load, ReduceOp, walk

MOST_PARTS, REACH = 4, 8
"""A kernel looks for partners among this many steps before it."""
LONGEST_ROW, MOST_ELEMENTS, MOST_VALUES = 16384, 1 << 18, 120


def share_launches(program: Program) -> None:
    launches: list[list[Step]] = []
    for step in program.steps:
        _place(step, launches)
    last = {buffer: at for at, steps in enumerate(launches) for step in steps for buffer in step.reads}
    needed = program.results
    program.steps = []
    for at, steps in enumerate(launches):
        kernels = [each for each in steps if isinstance(each, Kernel) and _kind(each)]
        if not kernels:
            program.steps += steps
        elif prologue := _prologue(kernels, program.steps):
            program.steps = [x for x in program.steps if not (isinstance(x, Group) and x.members == (prologue,))]
            kept = [x for x in prologue.stores if x.buffer in needed or last.get(x.buffer, 0) > at]
            program.steps.append(Group.of(kernels, prologue, kept))
        else:
            program.steps.append(Group.of(kernels))


def _is_small(kernel: Kernel) -> bool:
    """Whether a block can do each of its rows with no loop."""
    if kernel.payload or kernel.scans or len(kernel.inner) > 1 or varies(kernel.row_length):
        return False
    folds = [each for each in kernel.values if isinstance(each, ReduceOp)]
    is_plain = all(each.dtype == torch.float32 and len(each.inputs) == 1 for each in folds)
    fits = kernel.row_length <= LONGEST_ROW and size_hint(kernel.rows) * kernel.row_length <= MOST_ELEMENTS
    return is_plain and fits and len(kernel.values) <= MOST_VALUES


def _vectors(gemv: Kernel) -> set[Buffer]:
    return {x.buffer for x in walk(each.inputs[0] for each in gemv.dot_products) if isinstance(x, Load)}


def _kind(step: Step) -> Hashable:
    """Equal for kernels that can share a launch; None for those that share none."""
    if isinstance(step, Kernel) and step.dot_products:
        return frozenset(_vectors(step)), step.gemv_axes[:2], step.inner
    return "small" if isinstance(step, Kernel) and _is_small(step) else None


def _depends(later: Sequence[Step], earlier: Sequence[Step]) -> bool:
    written = {buffer for step in earlier for buffer in step.writes}
    return any(buffer in written for step in later for buffer in (*step.reads, *step.writes))


def _place(step: Step, launches: list[list[Step]]) -> None:
    """It joins an earlier launch, or that launch comes down to it."""
    kind = _kind(step)
    for at in range(len(launches) - 1, max(len(launches) - REACH, 0) - 1, -1) if kind else ():
        partners, between = launches[at], [each for launch in launches[at + 1 :] for each in launch]
        if _kind(partners[0]) == kind and len(partners) < MOST_PARTS and not _depends([step], partners):
            if not _depends([step], between):
                return partners.append(step)
            if not _depends(between, partners):
                return launches.append([*launches.pop(at), step])
    return launches.append([step])


def _prologue(gemvs: Sequence[Kernel], earlier: Sequence[Step]) -> Kernel | None:
    """The kernel that makes their one row, if each block can afford to run it."""
    vectors = _vectors(gemvs[0])
    for at in range(len(earlier) - 1, max(len(earlier) - REACH, 0) - 1, -1):
        if vectors.isdisjoint((step := earlier[at]).writes):
            continue
        if not isinstance(step, Group) or len(step.members) > 1 or _depends(earlier[at + 1 :], [step]):
            return None
        (kernel,), (k,) = step.members, gemvs[0].inner
        is_one_row = (*kernel.outer, *kernel.inner)[1:] == () and kernel.rows * kernel.row_length == k.extent
        is_whole = all(each.numel == k.extent for each in vectors) and vectors <= set(kernel.writes)
        others = {buffer for each in gemvs for buffer in each.reads}.intersection(kernel.writes) - vectors
        is_plain = not kernel.payload and not any(isinstance(each, Checked) for each in kernel.values)
        return kernel if is_one_row and is_whole and is_plain and len(vectors) == 1 and not others else None
    return None
