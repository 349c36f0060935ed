"""The blocks of keys that a mask hides from a whole group of queries, in the form in which a kernel skips them.

In every table, zeros mean that nothing is skipped.
"""

from dataclasses import dataclass

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Read
from kernelwright.compiler.ir.graph import Graph, Node, Reduce, own_index, reachable
from kernelwright.compiler.ir.index import Axis, Expr, expr
from kernelwright.compiler.templates.gemm import formats


@dataclass(frozen=True)
class Blocks:
    rows: int
    keys: int

    def axes(self, rows: int, keys: int) -> tuple[Axis, Axis]:
        return Axis("group", -(-rows // self.rows)), Axis("slot", -(-keys // self.keys))


ON_CPU, ON_GPU = Blocks(16, 8), Blocks(128, 64)


def _any_in_runs(mask: Node, dim: int, size: int) -> Node:
    if mask.shape[dim] == 1:
        return mask
    whole = formats.padded(mask, dim, size)
    shape = (*whole.shape[:dim], whole.shape[dim] // size, *whole.shape[dim + 1 :])
    return build.reshape(
        build.reduce("max", build.reshape(whole, (*shape[: dim + 1], size, *shape[dim + 1 :])), [dim + 1]), shape
    )


def skipping_reads(graph: Graph, mask: Node, batch: Expr, blocks: Blocks) -> list[Read]:
    """`mask` is true where a key is shown. Its batch or its rows may have the size 1.

    A CPU scans a row of flags. A GPU can fetch ahead only in a plain loop, so it gets a count and a list.
    """
    shown = build.cast(_any_in_runs(_any_in_runs(mask, 1, blocks.rows), 2, blocks.keys), torch.int32)
    graph.origins |= {each: "shown" for each in reachable([shown], {mask}) if isinstance(each, Reduce)}
    at = (batch if mask.shape[0] > 1 else expr(0), *map(expr, blocks.axes(*mask.shape[1:])))
    if blocks is ON_CPU:
        graph.origins[flags := build.sub(1, shown)] = "skipped"
        return [Read("skipped", flags, at)]
    slots = shown.shape[2]
    seen, space = build.running_count(shown, 2), (*shown.shape, slots)
    *outer, slot, block = own_index(space)
    is_earlier = build.apply("le", build.reindex(seen, space, [*outer, block]), build.position(space, slot))
    listed = build.reshape(build.reduce("sum", build.cast(is_earlier, torch.int32), [3], window=True), shown.shape)
    gaps = build.sub(listed, build.position(shown.shape, own_index(shown.shape)[2]))
    count = build.sub(slots, build.narrow(seen, 2, slots - 1, 1))
    graph.origins |= {seen: "shown_so_far", gaps: "gaps", count: "skipped"}
    return [Read("skipped", count, (*at[:2], expr(0))), Read("gap", gaps, at)]
