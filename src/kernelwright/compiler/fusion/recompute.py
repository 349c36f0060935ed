"""Pointwise kernels that their readers can do without.

Roots are chosen from a guess at how often each would be computed. Once kernels are merged, that can be counted: readers
share terms, as the stages of a butterfly do, or there is too little work to be worth a launch.
"""

import math
from collections import Counter, defaultdict
from dataclasses import replace
from functools import reduce

from kernelwright.compiler.fusion.roots import REPEATED
from kernelwright.compiler.fusion.short_axes import flattened, is_plain, written_out
from kernelwright.compiler.ir.axes import step_of, unflatten
from kernelwright.compiler.ir.index import expr
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.ops import OPS
from kernelwright.compiler.ir.program import Program, Step
from kernelwright.compiler.ir.values import Buffer, Checked, Load, Op, Rewriter, Value

LOAD_COST, BYTE_COST, LAUNCH_COST = 4, 2, 1 << 21
"""In additions. The last two are a GPU's."""
REACH, MAX_VALUES = 8, 500
SHORT, MAX_COPIES, LEAST_RUN, LEAST_ROWS = 4, 16, 16, 256


def recompute(program: Program, on_gpu: bool) -> None:
    steps: dict[int, Step] = dict(enumerate(program.steps))
    readers: dict[Buffer, set[int]] = defaultdict(set)
    for at, step in steps.items():
        for buffer in step.reads:
            readers[buffer].add(at)
    writers, results = Counter(x for step in program.steps for x in step.writes), program.results
    overwritten = {each.scatter.over for each in program.kernels if each.scatter}
    for at in range(len(steps)):
        maker = steps[at]
        if not isinstance(maker, Kernel) or not overwritten.isdisjoint(maker.reads):
            continue
        if any(program.stored.get(x) != REPEATED or writers[x] > 1 or x in results for x in maker.writes):
            continue
        slots = sorted({slot for buffer in maker.writes for slot in readers[buffer]})
        if not slots or slots[-1] > at + REACH or not _is_pointwise(maker):
            continue
        old = [step for slot in slots if isinstance(step := steps[slot], Kernel) and _can_take(step, maker)]
        if len(old) < len(slots):
            continue
        new = [_sharing(_with(maker, each)) for each in old]
        saved = on_gpu * (LAUNCH_COST + BYTE_COST * (_bytes([maker, *old]) - _bytes(new)))
        is_cheaper = sum(map(_work, new)) <= sum(map(_work, [maker, *old])) + saved
        if is_cheaper and all(len(each.values) <= MAX_VALUES for each in new):
            del steps[at]
            steps.update(zip(slots, new, strict=True))
            for buffer in maker.reads:
                readers[buffer] = readers[buffer] - {at} | set(slots)
    program.steps = list(steps.values())


def _is_pointwise(kernel: Kernel) -> bool:
    if not is_plain(kernel) or kernel.inner or len(kernel.outer) != 1:
        return False
    is_dense = all(each.offset == expr(kernel.outer[0]) for each in kernel.stores)
    return is_dense and not any(isinstance(each, Checked) for each in kernel.values)


def _can_take(reader: Kernel, maker: Kernel) -> bool:
    loads = [each for each in reader.loads if each.buffer in maker.writes]
    is_small = len(loads) * len(maker.values) <= 4 * MAX_VALUES
    is_generic = is_plain(reader) or (bool(reader.scatter) and not reader.symbols)
    return is_generic and is_small and not any(each.conditions for each in loads)


def _with(maker: Kernel, reader: Kernel) -> Kernel:
    made = {store.buffer: store.value for store in maker.stores}

    def computed(old: Value, new: Value) -> Value:
        if not isinstance(new, Load) or new.buffer not in made:
            return new
        return Rewriter({maker.outer[0]: new.offset})(made[new.buffer])

    ops, sources = tuple(dict.fromkeys(maker.ops + reader.ops)), tuple(dict.fromkeys(maker.sources + reader.sources))
    return replace(reader.rewritten(Rewriter(replace=computed), reader.outer, reader.inner), ops=ops, sources=sources)


def _sharing(kernel: Kernel) -> Kernel:
    """With its short axes written out, if their positions share most of their work."""
    if kernel.inner or kernel.scatter or kernel.rows < LEAST_ROWS * MAX_COPIES:
        return kernel
    shaped = unflatten(kernel)
    short = [x for x in shaped.outer if x.extent <= SHORT and step_of(shaped.stores[0].offset, x) >= LEAST_RUN]
    if not short or math.prod(axis.extent for axis in short) > MAX_COPIES:
        return kernel
    together = flattened(reduce(written_out, short, shaped))
    return together if 2 * _work(together) < _work(kernel) else kernel


def _work(kernel: Kernel) -> int:
    costs = (OPS[x.op].cost if isinstance(x, Op) else LOAD_COST * isinstance(x, Load) for x in kernel.values)
    return (sum(costs) + LOAD_COST * len(kernel.stores)) * kernel.rows * kernel.row_length


def _bytes(kernels: list[Kernel]) -> int:
    return sum(each.bytes_moved for each in kernels)
