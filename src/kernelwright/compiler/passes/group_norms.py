"""A group norm of a large image, from the statistics of each channel over runs of pixels.

In a channels-last image a group is a few bytes of each pixel, so a kernel for each group would fetch most of the image
many times. Each run is summed relative to its first pixel, and runs are joined by Chan's formula, so little cancels.
"""

import math
from dataclasses import dataclass

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.build import add, mul, reduce, sub
from kernelwright.compiler.ir.contractions import Convolution
from kernelwright.compiler.ir.graph import Constant, Graph, Map, Node, Reduce, Reindex, own_index
from kernelwright.compiler.ir.index import dense_strides, expr, ravel
from kernelwright.compiler.ir.rebuild import Rebuilder
from kernelwright.compiler.passes.base import Context, graph_pass

NOTE = "a group norm sums each channel first"
LEAST_ELEMENTS, LONGEST_RUN, LEAST_RUN = 1 << 22, 256, 16


@dataclass(frozen=True)
class _Norm:
    image: Node
    total: Reduce
    mean: Node
    deviation: Node

    @property
    def run(self) -> int:
        return max(each for each in range(1, LONGEST_RUN + 1) if math.prod(self.image.shape[2:]) % each == 0)


def _is_spread(node: Node) -> bool:
    """From each group to its elements."""
    return isinstance(node, Reindex) and list(node.index) == [*own_index(node.shape)[:2], expr(0)]


def _norm_of(squares: Node) -> _Norm | None:
    """If it sums the squared deviations in groups of an image's channels."""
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
    norm, own = _Norm(image := groups.source, total, centre.source, deviation), own_index(groups.shape)
    is_cut = ravel(groups.index, dense_strides(image.shape)) == ravel(own, dense_strides(groups.shape))
    is_cut &= (groups.shape[0], groups.numel) == (image.shape[0], image.numel) and image.shape[1] % groups.shape[1] == 0
    return norm if is_cut and _is_spread(centre) and image.numel >= LEAST_ELEMENTS and norm.run >= LEAST_RUN else None


@graph_pass("group norms", measured=True, fixed_sizes=True, needs=lambda target: target.mma)
def sum_channels_first(graph: Graph, context: Context) -> Graph:
    nodes = graph.nodes()
    found = {node: norm for node in nodes if (norm := _norm_of(node))}
    return _Runs(graph, found).run() if found and any(isinstance(x, Convolution) for x in nodes) else graph


class _Runs(Rebuilder):
    def __init__(self, old: Graph, found: dict[Node, _Norm]) -> None:
        super().__init__(old)
        self.by_squares = found
        self.by_total: dict[Node, _Norm] = {each.total: each for each in found.values()}
        self.by_deviation = {each.deviation: each for each in found.values()}
        self.of_runs: dict[_Norm, tuple[Node, Node]] = {}
        self.note(NOTE)

    def replace(self, old: Node, copy: Node) -> Node:
        if norm := self.by_total.get(old):
            self.of_runs[norm] = self.moments(norm)
            return mul(reduce("sum", self.of_runs[norm][0], [2]), norm.run)
        if norm := self.by_squares.get(old):
            means, squares = self.of_runs[norm]
            apart = sub(means, self.new[norm.mean])
            return reduce("sum", add(squares, mul(mul(apart, apart), norm.run)), [2])
        match old:
            case Map(op="mul", arguments=(deviation, Reindex() as scale)) if deviation in self.by_deviation:
                if _is_spread(scale):
                    return build.reshape(self.normalised(self.by_deviation[deviation], scale.source), old.shape)
        return copy

    def moments(self, norm: _Norm) -> tuple[Node, Node]:
        """The mean and the squared deviations of each run, by group."""
        image = self.new[norm.image]
        runs = build.reshape(image, (*image.shape[:2], math.prod(image.shape[2:]) // norm.run, norm.run))
        shifted = sub(runs, first := build.narrow(runs, 3, 0, 1))
        sums, squares = (reduce("sum", each, [3]) for each in (shifted, mul(shifted, shifted)))
        mean = mul(sums, 1 / norm.run)
        found = [build.stored(each) for each in (add(first, mean), sub(squares, mul(sums, mean)))]
        self.graph.layouts |= dict.fromkeys([sums, squares, *found], dense_strides(sums.shape, (0, 2, 3, 1)))
        shape = (*norm.total.shape[:2], sums.numel // norm.total.numel)
        return build.reshape(found[0], shape), build.reshape(found[1], shape)

    def normalised(self, norm: _Norm, scale: Node) -> Node:
        """From a mean and a scale for each channel, so that its kernel reads whole pixels."""
        sample, channel, *_ = own_index(shape := (*norm.image.shape[:2], 1, 1))
        group = channel // (shape[1] // norm.total.shape[1])
        mean, scale = (
            build.stored(build.reindex(self.new[x], shape, [sample, group, expr(0)])) for x in (norm.mean, scale)
        )
        return mul(sub(self.new[norm.image], mean), scale)
