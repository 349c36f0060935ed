"""Fewer launches on a GPU, where each costs as much as reading megabytes. A step of decoding has rules of its own."""

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence

import torch

from kernelwright.compiler.ir.kernel import Branched, Group, Kernel
from kernelwright.compiler.ir.program import Library, Program, Step
from kernelwright.compiler.ir.sizes import size_hint, varies
from kernelwright.compiler.ir.values import Buffer, Checked, Load, ReduceOp, walk

MOST_PARTS, REACH = 4, 8
"""A kernel looks for partners among this many steps before it."""
LONGEST_ROW, MOST_ELEMENTS, MOST_VALUES = 16384, 1 << 18, 120
SMALL_BYTES, LARGEST_BYTES = 8 << 20, 128 << 20
"""Outside decoding, a launch takes kernels that are small, and one more that is not."""
LONGEST_BRANCH_ROW, LONGEST_BRANCH_COLUMN = 4096, 512
"""A longer sweep may have to be cut into parts, which takes more launches."""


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


def share_small_launches(program: Program) -> None:
    """It comes after memory is reused, so it keeps the order of all that touches the same memory."""
    memory: dict[Buffer, set[Buffer]] = {}

    def touched(buffers: Iterable[Buffer]) -> set[Buffer]:
        return {each for buffer in buffers for each in memory.get(buffer, [buffer])}

    def conflict(first: Step, second: Step) -> bool:
        if not touched(first.writes).isdisjoint(touched(second.reads)):
            return True
        if not touched(second.writes).isdisjoint(touched(first.reads)):
            return True
        shared = touched(first.writes) & touched(second.writes)
        return bool(shared) and not all(_are_pieces(first, second, each) for each in shared)

    def apart(first: Iterable[Step], second: Iterable[Step]) -> bool:
        return not any(conflict(*pair) for pair in itertools.product(first, second))

    launches: list[list[Step]] = []
    for step in program.steps:
        if isinstance(step, Library) and step.call.aliases:
            memory[step.result] = touched(step.reads) | {step.result}
        memory |= {x: touched([program.homes[x]]) for x in step.writes if x in program.homes}
        launches.append([step])
        for at in range(len(launches) - 2, max(len(launches) - REACH, 0) - 1, -1) if _can_branch(step) else ():
            partners, between = launches[at], [each for launch in launches[at + 1 : -1] for each in launch]
            if _suit([*partners, step]) and apart(partners, [step]):
                if apart(between, [step]):
                    partners += launches.pop()
                    break
                if apart(partners, between):
                    launches[-1][:0] = launches[at]
                    del launches[at]
                    break
            if any(each.call.reason if isinstance(each, Library) else not _is_light(each) for each in partners):
                break  # to cross it might keep more memory alive
        if launches[-1] == [step] and _packs_weights(step):
            packing = [at for at, each in enumerate(launches[:-1]) if all(map(_packs_weights, each))]
            since = launches[packing[-1] : -1] if packing else []
            if since and _suit([*since[0], step]) and apart(itertools.chain(*since), [step]):
                since[0] += launches.pop()
    program.steps = [
        Branched.of([x for x in each if isinstance(x, Kernel)]) if each[1:] else each[0] for each in launches
    ]


def _are_pieces(first: Step, second: Step, buffer: Buffer) -> bool:
    """Whether each writes its own part of it. A background spans all of it."""
    if not (isinstance(first, Kernel) and isinstance(second, Kernel) and buffer in {*first.writes} & {*second.writes}):
        return False
    offsets = ([store.offset for store in each.stores if store.buffer is buffer] for each in (first, second))
    counts = (sum(math.prod(axis.extent for axis in at.axes) for at in each) for each in offsets)
    return not (first.symbols or second.symbols) and max(counts) < buffer.numel


def _can_branch(step: Step) -> bool:
    if not isinstance(step, Kernel) or step.symbols or step.bytes_moved > LARGEST_BYTES:
        return False
    if step.payload:
        return bool(step.scatter)
    largest = max(step.loads, key=lambda each: each.buffer.nbytes, default=None)
    is_along = largest and any(largest.offset.stride(axis) == 1 for axis in step.inner)
    return step.row_length <= (LONGEST_BRANCH_ROW if is_along else LONGEST_BRANCH_COLUMN)


def _is_light(kernel: Kernel) -> bool:
    return kernel.bytes_moved <= SMALL_BYTES and size_hint(kernel.rows * kernel.row_length) <= SMALL_BYTES // 2


def _packs_weights(step: Step) -> bool:
    """Whether it is a small copy of weights, as into channels-last. To make a few ahead costs little memory."""
    is_copy = isinstance(step, Kernel) and not step.inner and not step.payload and _is_light(step)
    return is_copy and bool(step.reads) and all(each.is_weight for each in step.reads)


def _suit(steps: Sequence[Step]) -> bool:
    """All branches get the registers of the longest, so the large one must not be far shorter than that."""
    kernels = [each for each in steps if isinstance(each, Kernel) and _can_branch(each)]
    if not len(kernels) == len(steps) <= MOST_PARTS or len(large := [x for x in kernels if not _is_light(x)]) > 1:
        return False
    return all(len(each.values) <= 2 * len(x.values) + 20 for x in large for each in kernels)
