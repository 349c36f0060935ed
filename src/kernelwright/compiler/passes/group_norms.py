"""A group norm of a large image, from the statistics of each channel over runs of pixels.

In a channels-last image a group is a few bytes of each pixel, so a kernel for each group would fetch most of the image
many times. Each run is summed relative to its first pixel, and runs are joined by Chan's formula, so little cancels.
After a convolution, the runs can be patches of pixels and channels that its epilogue sums.
"""

import math
from dataclasses import dataclass

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.build import add, mul, reduce, sub
from kernelwright.compiler.ir.contractions import Convolution
from kernelwright.compiler.ir.graph import Constant, Graph, Map, Node, Reduce, Reindex, own_index
from kernelwright.compiler.ir.index import dense_strides, expr, ravel
from kernelwright.compiler.ir.rebuild import Rebuilder
from kernelwright.compiler.ir.tiling import HELD, WARP_ROWS
from kernelwright.compiler.passes.base import Context, graph_pass

NOTE = "a group norm sums each channel first"
LEAST_ELEMENTS, LONGEST_RUN, LEAST_RUN = 1 << 22, 256, 16
LEAST_PATCH, MOST_STEPS = 4, 6


@dataclass(frozen=True)
class _Norm:
    image: Node
    total: Reduce
    mean: Node
    deviation: Node

    @property
    def run(self) -> int:
        return max(each for each in range(1, LONGEST_RUN + 1) if math.prod(self.image.shape[2:]) % each == 0)

    @property
    def patch(self) -> int:
        """The channels of one group that a thread holds."""
        return math.gcd(self.image.shape[1] // self.total.shape[1], HELD)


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


def _follows_convolution(node: Node, depth: int = MOST_STEPS) -> bool:
    """Element by element."""
    parts = node.arguments if isinstance(node, Map) and depth else ()
    return isinstance(node, Convolution) or any(_follows_convolution(each, depth - 1) for each in parts)


@graph_pass("group norms in epilogues", by_default=False, fixed_sizes=True, needs=lambda target: target.cuda_cpp)
def sum_patches(graph: Graph, context: Context) -> Graph:
    """Only in bf16, whose squares add up in fp32 with bits to spare, so that they need no shift."""
    norms = {node: norm for node in graph.nodes() if (norm := _norm_of(node)) and norm.image.dtype == torch.bfloat16}
    found = {
        node: norm
        for node, norm in norms.items()
        if norm.patch >= LEAST_PATCH and math.prod(norm.image.shape[2:]) % WARP_ROWS == 0
        if _follows_convolution(norm.image)
    }
    return _Patches(graph, found).run() if found else graph


class _Runs(Rebuilder):
    title = NOTE

    def __init__(self, old: Graph, found: dict[Node, _Norm]) -> None:
        super().__init__(old)
        self.by_squares = found
        self.by_total: dict[Node, _Norm] = {each.total: each for each in found.values()}
        self.by_deviation = {each.deviation: each for each in found.values()}
        self.of_runs: dict[_Norm, tuple[Node, Node]] = {}
        self.note(self.title)

    def replace(self, old: Node, copy: Node) -> Node:
        if norm := self.by_total.get(old):
            self.of_runs[norm] = self.moments(norm)
            return mul(reduce("sum", self.of_runs[norm][0], [2]), self.terms(norm))
        if norm := self.by_squares.get(old):
            means, squares = self.of_runs[norm]
            apart = sub(means, self.new[norm.mean])
            return reduce("sum", add(squares, mul(mul(apart, apart), self.terms(norm))), [2])
        match old:
            case Map(op="mul", arguments=(deviation, Reindex() as scale)) if deviation in self.by_deviation:
                if _is_spread(scale):
                    return build.reshape(self.normalised(self.by_deviation[deviation], scale.source), old.shape)
        return copy

    def terms(self, norm: _Norm) -> int:
        return norm.run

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


class _Patches(_Runs):
    title = "a convolution's epilogue sums for the group norm after it"

    def terms(self, norm: _Norm) -> int:
        return WARP_ROWS * norm.patch

    def moments(self, norm: _Norm) -> tuple[Node, Node]:
        images, channels, *sides = norm.image.shape
        cut = (images, channels // norm.patch, norm.patch, math.prod(sides) // WARP_ROWS, WARP_ROWS)
        patches = build.permute(build.reshape(build.rounded(self.new[norm.image]), cut), [0, 1, 3, 4, 2])
        patches = build.reshape(patches, (*patches.shape[:3], self.terms(norm)))
        shape = (*norm.total.shape[:2], norm.total.extent // self.terms(norm))
        sums, squares = (build.reshape(reduce("sum", each, [3]), shape) for each in (patches, mul(patches, patches)))
        mean = mul(sums, 1 / self.terms(norm))
        return mean, build.clamp(sub(squares, mul(sums, mean)), 0, None)
