"""Moves a GEMV's dot products into the pointwise kernels that read them, which become its epilogues.

One output may take several: a gate and its value, or the two halves that a rotary embedding turns. Slices of one GEMV
go to their own kernels. It is done only if no product is then computed twice.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from kernelwright.compiler.ir import values
from kernelwright.compiler.ir.index import Axis, Digit, Expr, dense_strides, expr, ravel, unravel
from kernelwright.compiler.ir.kernel import Kernel, wide
from kernelwright.compiler.ir.program import Program, Step
from kernelwright.compiler.ir.sizes import Undecided, at_most, divides, size_hint, varies
from kernelwright.compiler.ir.values import Buffer, Convert, Inside, Load, Op, ReduceOp, Rewriter, Value

MAX_PRODUCTS, MAX_EPILOGUE = 8, 200
Gemvs = Mapping[Buffer, Kernel]
"""By the buffer that each stores."""


def fuse_gemvs(program: Program) -> None:
    program.steps = [_with_scales_outside(x) if isinstance(x, Kernel) and x.dot_products else x for x in program.steps]
    for _ in range(2):  # a bias may stand between a GEMV and the kernels that slice it
        kernels = (each for each in program.steps if isinstance(each, Kernel) and _stores_in_order(each))
        _fuse(program, {each.writes[0]: each for each in kernels if each.writes[0] not in program.results})


def _stores_in_order(kernel: Kernel) -> bool:
    if not kernel.dot_products or len(kernel.stores) > 1:
        return False
    in_order = ravel(list(map(expr, kernel.outer)), dense_strides([axis.extent for axis in kernel.outer]))
    return kernel.stores[0].offset == in_order and kernel.writes[0].numel == kernel.rows


def _fuse(program: Program, gemvs: Gemvs) -> None:
    while gemvs:
        fused = {step: _fused(step, gemvs) for step in program.steps if not gemvs.keys().isdisjoint(step.reads)}
        if not (refused := _refused(fused, gemvs)):
            steps = (step for step in program.steps if gemvs.keys().isdisjoint(step.writes))
            program.steps = [found[0] if (found := fused.get(step)) else step for step in steps]
            return
        gemvs = {buffer: kernel for buffer, kernel in gemvs.items() if buffer not in refused}


def _with_scales_outside(gemv: Kernel) -> Kernel:
    """The scale of a whole column of int8 or fp8 numbers multiplies the sum instead."""
    (store,), (product,), (k,) = gemv.stores, gemv.dot_products, gemv.inner
    a, b = product.inputs
    b = b.inputs[0] if isinstance(b, Convert) else b
    if isinstance(b, Op) and b.op == "mul":
        for codes, scale in (b.inputs, b.inputs[::-1]):
            if k not in scale.axes and values.stored_byte(codes)[1]:
                total = values.apply("mul", values.fold("dot", [a, codes], [k]), scale)
                return replace(gemv, stores=(replace(store, value=total),))
    return gemv


def _refused(fused: Mapping[Step, tuple[Kernel, dict[Buffer, int]] | None], gemvs: Gemvs) -> set[Buffer]:
    computed: dict[Buffer, int] = defaultdict(int)
    for found in filter(None, fused.values()):
        for buffer, count in found[1].items():
            computed[buffer] += count
    failed = {buffer for step, found in fused.items() if not found for buffer in step.reads if buffer in gemvs}
    return failed | {buffer for buffer, count in computed.items() if not at_most(count, buffer.numel)}


def _fused(step: Step, gemvs: Gemvs) -> tuple[Kernel, dict[Buffer, int]] | None:
    """With how many elements of each GEMV it computes."""
    if not isinstance(step, Kernel) or step.payload or step.inner or len(step.outer) != 1:
        return None
    feeders = [gemvs[buffer] for buffer in step.reads if buffer in gemvs]
    if len(step.values) > MAX_EPILOGUE or len({(each.gemv_axes[:2], each.inner) for each in feeders}) > 1:
        return None
    found: list[tuple[Kernel, dict[Buffer, int]]] = []
    for outer, places in _layouts(step, feeders[0]):
        try:
            found += filter(None, [_inlined(step, outer, places, gemvs)])
        except Undecided:
            continue
    found.sort(key=lambda x: (size_hint(sum(x[1].values())), size_hint(x[0].gemv_axes[0].extent)))
    return found[0] if found else None


def _layouts(step: Kernel, gemv: Kernel) -> Iterator[tuple[tuple[Axis, ...], list[Expr]]]:
    """Axes for the step, and the places along its old axis that each position then does."""
    batch, rows, columns = (axis.extent for axis in gemv.gemv_axes[:3])
    leads = [(batch, rows), (1, rows)] + [(step.rows // columns, 1)] * (rows == 1 and divides(columns, step.rows))
    conditions = [each for value in step.values if isinstance(value, Inside) for each in value.conditions]
    periods = {
        (each.size, atom.modulus or 0) for each in conditions for atom in each.index.atoms() if isinstance(atom, Digit)
    }
    for batch, rows in dict.fromkeys(leads):
        if not divides(batch * rows, step.rows) or varies(width := step.rows // (batch * rows)):
            continue
        cuts = {(run, (period or width) // run) for run, period in periods if not varies(run, period)}
        cuts |= {(each.size, width // each.size) for each in conditions if not varies(each.size)}
        for run, count in [(1, 1), *sorted(cuts)]:
            if 1 <= count <= MAX_PRODUCTS and width % (run * count) == 0:
                g, m, n = outer = Axis("g", batch), Axis("m", rows), Axis("n", width // count)
                first = (expr(g) * rows + expr(m)) * width + expr(n) // run * (run * count) + expr(n) % run
                yield outer, [first + at * run for at in range(count)]


def _inlined(
    step: Kernel, outer: tuple[Axis, ...], places: list[Expr], gemvs: Gemvs
) -> tuple[Kernel, dict[Buffer, int]] | None:
    taken: dict[Buffer, set[Value]] = defaultdict(set)

    def product(old: Value, new: Value) -> Value:
        if not isinstance(new, Load) or new.conditions or not (gemv := gemvs.get(new.buffer)):
            return new
        axes = dict(zip(gemv.outer, unravel(new.offset, [axis.extent for axis in gemv.outer]), strict=True))
        taken[new.buffer].add(total := Rewriter(axes)(gemv.stores[0].value))
        return total

    rewriters = [Rewriter({step.outer[0]: place}, product) for place in places]
    stores = tuple(store.rewritten(rewriter) for rewriter in rewriters for store in step.stores)
    feeders = [gemvs[buffer] for buffer in step.reads if buffer in gemvs]
    ops = tuple(dict.fromkeys(op for each in (*feeders, step) for op in each.ops))
    sources = tuple(dict.fromkeys(source for each in (*feeders, step) for source in each.sources))
    kernel = Kernel(wide(outer), feeders[0].inner, stores, ops, owner=feeders[0].owner, sources=sources)
    products, (_, m, n) = kernel.dot_products, outer
    if not gemvs.keys().isdisjoint(kernel.reads) or not 1 <= len(products) <= MAX_PRODUCTS:
        return None
    if not all(_is_gemv(each, m, n) for each in products):
        return None
    return kernel, {buffer: len(totals.intersection(kernel.values)) * kernel.rows for buffer, totals in taken.items()}


def _is_gemv(product: ReduceOp, m: Axis, n: Axis) -> bool:
    a, b = product.inputs
    return n not in a.axes and m not in b.axes
