"""What a kernel does with its tiled product, in the tiling's axes."""

from dataclasses import replace

import torch

from kernelwright.compiler.ir import values
from kernelwright.compiler.ir.graph import dim_axes
from kernelwright.compiler.ir.index import Expr, Within, expr, open_conditions
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.values import Buffer, Load, Rewriter, Value


def epilogue(kernel: Kernel) -> tuple[Kernel, Value]:
    """The kernel's stores, and the value in them that stands for the product."""
    stores, (total,) = shared_epilogue(kernel)
    return stores, total


def shared_epilogue(kernel: Kernel) -> tuple[Kernel, list[Value]]:
    """Likewise, with a value for each of its products."""
    assert kernel.dot
    tiling = kernel.dot.tiling
    axes = (tiling.batch, tiling.rows, tiling.planes, tiling.columns, tiling.phases)
    totals = [values.load(Buffer("total", (), (), torch.float32), sum(map(expr, axes), Expr())) for _ in kernel.dots]
    places = dict(zip(dim_axes(tiling.shape), tiling.at, strict=True))
    edges = {dim: Within(at, dim.extent) for dim, at in places.items()}

    def inside_result(old: Value, new: Value) -> Value:
        if isinstance(new, Load):
            conditions = [edge for dim, edge in edges.items() if dim in old.axes]
            return values.load(new.buffer, new.offset, (*new.conditions, *conditions), new.fill)
        return new

    rewriter = Rewriter(places, inside_result)
    rewriter.done.update(zip(kernel.dots, totals, strict=True))
    conditions = open_conditions(edges.values())
    stores = tuple(replace(store.rewritten(rewriter), conditions=conditions) for store in kernel.stores)
    return replace(kernel, outer=axes, stores=stores), totals
