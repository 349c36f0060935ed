"""The generic generators write these kernels, so there is no payload."""

from collections.abc import Iterator
from typing import Self

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Contraction, Convolution, Matmul
from kernelwright.compiler.ir.graph import Node, Reduce, changed, own_index
from kernelwright.compiler.ir.sizes import varies
from kernelwright.compiler.passes.operands import LEAST_STRETCH, can_compute_operand
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.base import Algorithm, Candidate, Expansion, proposes, with_bias

FEW_TAPS = 64


@proposes(Matmul, Convolution)
def candidates(node: Contraction, target: Target) -> Iterator[Candidate]:
    """For a side of up to four, or up to two channels."""
    if node.is_thin:
        has_few_taps = isinstance(node, Convolution) and node.multiplications <= FEW_TAPS * node.numel
        yield Candidate("direct", Direct(), -10 if has_few_taps else 10)


class Direct(Algorithm):
    def __str__(self) -> str:
        return "direct"

    def with_symbolic_sizes(self, node: Contraction, target: Target) -> Self | None:
        return None if isinstance(node, Matmul) and varies(node.a.shape[2]) else self

    def build(self, expansion: Expansion, old: Contraction, node: Matmul | Convolution) -> Node:
        return with_bias(_matmul(node) if isinstance(node, Matmul) else _convolution(node), node)


def _matmul(node: Matmul) -> Node:
    space = (*node.flat_shape, node.a.shape[2])
    batch, row, column, k = own_index(space)
    a, b = build.reindex(node.a, space, [batch, row, k]), build.reindex(node.b, space, [batch, column, k])
    total = build.reduce("sum", build.mul(a, b), [3], window=True)
    if isinstance(total, Reduce) and total.extent >= LEAST_STRETCH and can_compute_operand(node):
        total = changed(total, swept=True)  # packed values are neighbours along K
    return build.reshape(total, node.shape)


def _convolution(node: Convolution) -> Node:
    rank = len(node.shape)
    space = (*node.shape, *node.b.shape[1:])
    index = own_index(space)
    sample, output, *positions = index[:rank]
    channel, *taps = index[rank:]
    spots = [at * s.stride + tap * s.dilation for s, at, tap in zip(node.slides, positions, taps, strict=True)]
    source = [sample, output // node.outputs_per_group * node.inputs_per_group + channel, *spots]
    x = build.reindex(node.padded(node.a), space, source)
    terms = build.mul(x, build.reindex(node.b, space, [output, channel, *taps]))
    return build.reshape(build.reduce("sum", terms, range(rank, len(space)), window=True), node.shape)
