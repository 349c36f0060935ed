"""The statistics of a group norm, from those of each channel over runs of pixels.

In a channels-last image a group is a few bytes of each pixel, so a kernel for each group would fetch most of the
image many times. A run's mean and squared deviations are joined as in Chan's formula, in which nothing cancels.
"""

import math

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.build import add, mul, reduce, sub
from kernelwright.compiler.ir.contractions import Convolution
from kernelwright.compiler.ir.graph import Constant, Graph, Map, Node, Reduce, Reindex, own_index
from kernelwright.compiler.ir.index import dense_strides, ravel
from kernelwright.compiler.ir.rebuild import Rebuilder
from kernelwright.compiler.passes.base import Context, graph_pass

NOTE = "a group norm sums each channel first"
LEAST_ELEMENTS, LONGEST_RUN, LEAST_RUN = 1 << 21, 64, 16


def _mean_of(squares: Node) -> tuple[Reduce, Node] | None:
    """If it sums the squared deviations in groups of an image's channels: the sum for their mean, and the image."""
    match squares:
        case Reduce(kind="sum", dims=(2,), source=Map(op="mul", arguments=(Map(op="sub") as deviation, again))):
            groups, centre = deviation.arguments
        case _:
            return None
    match centre:
        case Reindex(source=Map(op="div", arguments=(Reduce(kind="sum", dims=(2,)) as total, Constant() as count))):
            is_own = again is deviation and total.source is groups and count.number == total.extent
        case _:
            return None
    if not (is_own and isinstance(groups, Reindex) and (len(groups.shape), len(groups.source.shape)) == (3, 4)):
        return None
    image, own = groups.source, own_index(groups.shape)
    is_cut = ravel(groups.index, dense_strides(image.shape)) == ravel(own, dense_strides(groups.shape))
    is_cut &= groups.numel == image.numel and groups.shape[2] % math.prod(image.shape[2:]) == 0
    is_spread = list(centre.index[:2]) == own[:2]
    return (
        (total, image) if is_cut and is_spread and image.numel >= LEAST_ELEMENTS and _run(image) >= LEAST_RUN else None
    )


def _run(image: Node) -> int:
    return max(each for each in range(1, LONGEST_RUN + 1) if math.prod(image.shape[2:]) % each == 0)


@graph_pass("group norms", measured=True, fixed_sizes=True, needs=lambda target: target.mma)
def sum_channels_first(graph: Graph, context: Context) -> Graph:
    nodes = graph.nodes()
    found = {node: pair for node in nodes if (pair := _mean_of(node))}
    return _Runs(graph, found).run() if found and any(isinstance(x, Convolution) for x in nodes) else graph


class _Runs(Rebuilder):
    def __init__(self, old: Graph, found: dict[Node, tuple[Reduce, Node]]) -> None:
        super().__init__(old)
        self.images = dict(found.values())
        self.totals = {squares: total for squares, (total, _) in found.items()}
        self.of_runs: dict[Node, tuple[Node, Node]] = {}
        self.note(NOTE)

    def replace(self, old: Node, copy: Node) -> Node:
        if isinstance(old, Reduce) and old in self.images:
            image = self.new[self.images[old]]
            runs = build.reshape(image, (*image.shape[:2], math.prod(image.shape[2:]) // _run(image), _run(image)))
            sums = reduce("sum", runs, [3])
            deviation = sub(runs, mul(sums, 1 / _run(image)))
            squares = reduce("sum", mul(deviation, deviation), [3])
            self.graph.layouts |= dict.fromkeys([sums, squares], dense_strides(sums.shape, (0, 2, 3, 1)))
            shape = (*old.shape[:2], sums.numel // old.numel)
            self.of_runs[old] = build.reshape(sums, shape), build.reshape(squares, shape)
            return reduce("sum", self.of_runs[old][0], [2])
        if total := self.totals.get(old):
            (sums, squares), run = self.of_runs[total], _run(self.images[total])
            apart = sub(mul(sums, 1 / run), mul(self.new[total], 1 / total.extent))
            return reduce("sum", add(squares, mul(mul(apart, apart), run)), [2])
        return copy
