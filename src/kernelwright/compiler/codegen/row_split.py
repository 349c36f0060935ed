"""Cutting each row into parts that run in parallel, for kernels with few rows or very long ones.

Each phase but the last leaves one partial result for each part, and the next phase combines them.
Sums of exp(x - a) and of (x - a)^2 do not wait for `a`: each part uses its own maximum or mean and is
corrected afterwards. So softmax and the norms need two phases, not three.
"""

import math
from collections import defaultdict
from dataclasses import replace

import torch

from kernelwright.compiler.ir import values
from kernelwright.compiler.ir.index import Axis, Expr, Within, dense_strides, expr, ravel
from kernelwright.compiler.ir.kernel import Kernel, Store
from kernelwright.compiler.ir.ops import REDUCTIONS
from kernelwright.compiler.ir.values import Buffer, Checked, Load, Op, ReduceOp, Rewriter, ScanOp, Value, apply, literal

PART, EACH_PART = "part", "p"


def split(kernel: Kernel, chunk: int) -> list[Kernel]:
    """The phases of a kernel whose one inner axis is cut into pieces of length `chunk`."""
    return _Splitter(kernel, chunk).phases()


class _Splitter:
    def __init__(self, kernel: Kernel, chunk: int) -> None:
        (self.column,) = kernel.inner
        self.kernel = kernel
        count = -(-self.column.extent // chunk)
        self.part, self.each_part, self.local = Axis(PART, count), Axis(EACH_PART, count), Axis(self.column.name, chunk)
        position = expr(self.part) * chunk + expr(self.local)
        self.in_row = Within(position, self.column.extent)
        self.rewriter = Rewriter({self.column: position}, self.replace)
        self.workspace: dict[Value, Buffer] = {}
        self.phase_of: dict[Buffer, int] = {}

    def phase(self, *roots: Value) -> int:
        """The first phase in which all of `roots` can be computed."""
        loads = (value for value in values.walk(roots) if isinstance(value, Load) and value.buffer in self.phase_of)
        return max((self.phase_of[load.buffer] + 1 for load in loads), default=0)

    def slot(self, part: Axis) -> Expr:
        axes = (*self.kernel.outer, part)
        return ravel([expr(axis) for axis in axes], dense_strides([axis.extent for axis in axes]))

    def shared(self, partial: Value, name: str) -> Value:
        """What every part has for `partial`, along the axis `each_part`."""
        if partial not in self.workspace:
            buffer = Buffer(f"partial_{name}", (self.kernel.rows * self.part.extent,), (1,), partial.dtype)
            self.phase_of[buffer] = self.phase(partial)
            self.workspace[partial] = buffer
        return values.load(self.workspace[partial], self.slot(self.each_part))

    def locally(self, kind: str, *inputs: Value) -> Value:
        fills = [values.identity(kind, inputs[0].dtype), *(values.identity("min", each.dtype) for each in inputs[1:])]
        real = values.inside([self.in_row])
        return values.fold(
            kind, [apply("where", real, *pair) for pair in zip(inputs, fills, strict=True)], [self.local]
        )

    def overall(self, kind: str, *inputs: Value) -> Value:
        return values.fold(kind, inputs, [self.each_part])

    def replace(self, old: Value, new: Value) -> Value:
        if isinstance(new, Load) and self.column in old.axes:
            return values.load(new.buffer, new.offset, (*new.conditions, self.in_row), new.fill)
        if isinstance(new, Checked) and self.column in old.axes:
            position = apply("where", values.inside([self.in_row]), new.inputs[0], literal(0, new.dtype))
            return values.checked(position, new.extent)
        if isinstance(new, ScanOp):
            totals = self.shared(self.locally(new.kind, *new.inputs), new.kind)
            earlier = values.inside([Within(expr(self.part) - expr(self.each_part) - 1, self.part.extent)])
            carry = self.overall(new.kind, apply("where", earlier, totals, values.identity(new.kind, new.dtype)))
            return apply(REDUCTIONS[new.kind].combine, carry, values.running(new.kind, new.inputs[0], self.local))
        if not isinstance(new, ReduceOp):
            return new
        if REDUCTIONS[new.kind].positional:
            plain = new.kind.removeprefix("arg")
            best = self.shared(self.locally(plain, new.inputs[0]), plain)
            return self.overall(new.kind, best, self.shared(self.locally(new.kind, *new.inputs), new.kind))
        return self.rebased(new) or self.overall(new.kind, self.shared(self.locally(new.kind, *new.inputs), new.kind))

    def rebased(self, fold: ReduceOp) -> Value | None:
        match fold.kind, fold.inputs:
            case "sum", (Op(op="exp" | "mul", inputs=(Op(op="sub", inputs=(x, anchor)) as gap, *rest)) as term,):
                late = self.local not in anchor.axes and self.phase(anchor) > self.phase(x)
                if late and x.dtype.is_floating_point and rest in ([], [gap]):
                    return self.exponentials(x, anchor) if term.op == "exp" else self.squares(x, anchor)
        return None

    def exponentials(self, x: Value, anchor: Value) -> Value:
        peak = self.locally("max", x)
        infinite = apply("eq", apply("abs", peak), literal(math.inf, x.dtype))
        own_anchor = apply("where", infinite, literal(0, x.dtype), peak)
        sums = self.shared(self.locally("sum", apply("exp", apply("sub", x, own_anchor))), "sum")
        return self.overall("sum", apply("mul", sums, apply("exp", apply("sub", self.shared(peak, "max"), anchor))))

    def squares(self, x: Value, anchor: Value) -> Value:
        def length(part: Axis) -> Value:
            left = (self.column.extent - expr(part) * self.local.extent).capped(self.local.extent)
            return values.convert(values.index(left, torch.int64), x.dtype)

        def square_of_gap(value: Value, centre: Value) -> Value:
            return apply("mul", gap := apply("sub", value, centre), gap)

        total = self.locally("sum", x)
        own = self.locally("sum", square_of_gap(x, apply("div", total, length(self.part))))
        means = apply("div", self.shared(total, "sum"), length(self.each_part))
        correction = apply("mul", length(self.each_part), square_of_gap(means, anchor))
        return self.overall("sum", apply("add", self.shared(own, "squares"), correction))

    def phases(self) -> list[Kernel]:
        """Elements that need none of the last partial results are stored beside them, which saves a pass."""
        kernel = self.kernel
        rewritten = [(store.rewritten(self.rewriter), kernel.is_inner(store)) for store in kernel.stores]
        partials = defaultdict(list)
        for value, buffer in self.workspace.items():
            partials[self.phase_of[buffer]].append(Store(buffer, self.slot(self.part), value))
        elements = [store for store, is_inner in rewritten if is_inner]
        is_early = self.phase(*(root for each in elements for root in each.roots)) in partials
        per_part, last = bool(elements) and not is_early, list[Store]()
        for store, is_inner in rewritten:
            condition = self.in_row if is_inner else Within(expr(self.part), 1)
            conditions = (condition,) * ((is_inner or per_part) and not condition.always)
            (partials[max(partials)] if is_inner and is_early else last).append(replace(store, conditions=conditions))
        by_part, inner = (*kernel.outer, self.part), (self.each_part, self.local)
        phases = [replace(kernel, outer=by_part, inner=inner, stores=tuple(partials[at])) for at in sorted(partials)]
        return [*phases, replace(kernel, outer=by_part if per_part else kernel.outer, inner=inner, stores=tuple(last))]
