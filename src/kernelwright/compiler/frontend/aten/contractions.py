"""Linear layers, matmuls, einsum and convolutions."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from kernelwright.compiler.frontend.aten.pointwise import scaled
from kernelwright.compiler.frontend.aten.registry import Result, Unsupported, known, lowers, optional
from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Convolution, Matmul, Slide
from kernelwright.compiler.ir.graph import Assemble, Constant, Node
from kernelwright.compiler.ir.sizes import size_hint, varies

Labelled = tuple[Node, Sequence[Any]]
"""A tensor with a label for each dimension."""


def _check(out: Result, *operands: Node | None) -> None:
    if not out.dtype.is_floating_point or any(each and each.dtype != out.dtype for each in operands):
        raise Unsupported("it is a library call")


@lowers("linear")
def linear(out: Result, x: Node, weight: Node, bias: Node | None = None) -> Node:
    _check(out, x, weight, bias)
    if len(weight.shape) != 2 or (bias and bias.shape != weight.shape[:1]):
        raise Unsupported("it is a library call")
    depth = x.shape[-1]
    left, right = (build.reshape(each, (1, each.numel // depth, depth)) for each in (x, weight))
    return Matmul(out.shape, out.dtype, left, right, bias)


def _arranged(operand: Labelled, labels: Sequence[Any]) -> Node:
    """With its dimensions in the order of `labels`, and size 1 for those that it lacks."""
    node, own = operand
    ordered = build.permute(node, [own.index(label) for label in labels if label in own])
    return build.reshape(ordered, [node.shape[own.index(label)] if label in own else 1 for label in labels])


def _summed(operand: Labelled, needed: set[Any]) -> Labelled:
    """Without the dimensions that nothing else uses, and those that only broadcast."""
    node, own = operand
    kept = [dim for dim, label in enumerate(own) if label in needed and node.shape[dim] != 1]
    summed = [dim for dim in range(len(own)) if dim not in kept and node.shape[dim] != 1]
    total = build.reduce("sum", node, summed) if summed else node  # a sum widens, which would cost a copy
    total = total if total.dtype == node.dtype else build.copy(total, node.dtype)
    return build.reshape(total, [node.shape[dim] for dim in kept]), [own[dim] for dim in kept]


def _pair(left: Labelled, right: Labelled, needed: Sequence[Any], sizes: dict[Any, int]) -> Labelled:
    left, right = _summed(left, {*needed, *right[1]}), _summed(right, {*needed, *left[1]})
    left, right = _summed(left, {*needed, *right[1]}), _summed(right, {*needed, *left[1]})
    dtype = left[0].dtype
    depth = [label for label in left[1] if label not in needed]
    batch = [label for label in needed if label in left[1] and label in right[1]]
    rows, columns = ([each for each in needed if each in side[1] and each not in batch] for side in (left, right))
    labels = batch + rows + columns
    if not depth:
        return build.copy(build.mul(_arranged(left, labels), _arranged(right, labels)), dtype), labels

    def matrix(operand: Labelled, free: list[Any]) -> Node:
        extents = [math.prod(sizes[label] for label in group) for group in (batch, free, depth)]
        return build.reshape(_arranged(operand, batch + free + depth), extents)

    return Matmul(
        tuple(sizes[each] for each in labels), dtype, matrix(left, rows), matrix(right, columns), None
    ), labels


def contract(out: Result, operands: list[Labelled], result: Sequence[Any]) -> Node:
    """Multiplies pairs of operands, always the pair whose product is the smallest."""
    _check(out, *(node for node, _ in operands))
    sizes: dict[Any, int] = {}
    for node, labels in operands:
        sizes |= {
            label: max(size, sizes.get(label, 1), key=size_hint) for label, size in zip(labels, node.shape, strict=True)
        }

    def needed(pair: tuple[int, int]) -> list[Any]:
        others = [label for at, (_, labels) in enumerate(operands) if at not in pair for label in labels]
        own = {label for at in pair for label in operands[at][1]}
        return [label for label in dict.fromkeys([*result, *others]) if label in own]

    while len(operands) > 1:
        pairs = itertools.combinations(range(len(operands)), 2)
        pair = min(pairs, key=lambda pair: math.prod(size_hint(sizes[label]) for label in needed(pair)))
        joined = _pair(operands[pair[0]], operands[pair[1]], needed(pair), sizes)
        operands = [joined, *(each for at, each in enumerate(operands) if at not in pair)]
    node, labels = operands[0]
    if isinstance(node, Matmul) and list(labels) == [label for label in result if sizes[label] != 1]:
        return Matmul(out.shape, node.dtype, node.a, node.b, None)
    return _arranged(_summed(operands[0], set(result)), result)


@lowers("matmul.default mm.default bmm.default mv.default dot.default")
def matmul(out: Result, left: Node, right: Node) -> Node:
    def labels(node: Node, last: list[str]) -> list[Any]:
        return [*range(2 - len(node.shape), 0), *last] if len(node.shape) > 1 else ["depth"]

    ours, theirs = labels(left, ["rows", "depth"]), labels(right, ["depth", "columns"])
    batch = sorted({label for label in ours + theirs if isinstance(label, int)})
    result = [*batch, *(label for label in ("rows", "columns") if label in ours + theirs)]
    return contract(out, [(left, ours), (right, theirs)], result)


@lowers("addmm.default baddbmm.default addmv.default")
def add_matmul(out: Result, extra: Node, left: Node, right: Node, beta: Any = 1, alpha: Any = 1) -> Node:
    known(beta, alpha)
    if (beta, alpha, len(right.shape), extra.shape) == (1, 1, 2, out.shape[1:]):
        return linear(out, left, build.permute(right, [1, 0]), extra)
    product = scaled(matmul(out, left, right), alpha)
    return build.add(product, scaled(extra, beta)) if beta else product


@lowers("einsum")
def einsum(out: Result, equation: str, tensors: Sequence[Node], path: Any = None) -> Node:
    given, arrow, wanted = equation.replace(" ", "").partition("->")

    def labels(text: str, rank: int) -> list[Any]:
        before, dots, after = text.partition("...")
        return [*before, *range(len(before + after) - rank if dots else 0, 0), *after]

    operands: list[Labelled] = [
        (node, labels(text, len(node.shape))) for text, node in zip(given.split(","), tensors, strict=True)
    ]
    if len(operands) < 2 or any(len(set(own)) < len(own) for _, own in operands):
        raise Unsupported("it is a library call")
    if not arrow:
        wanted = "..." + "".join(sorted(each for each in given if each.isalpha() and given.count(each) == 1))
    return contract(out, operands, labels(wanted, len(out.shape)))


@lowers("convolution.default")
def convolution(out: Result, x: Node, weight: Node, bias: Node | None, *settings: Any) -> Node:
    stride, padding, dilation, transposed, _, groups = settings
    _check(out, x, weight, bias)
    rank = len(weight.shape) - 2
    if len(x.shape) != len(weight.shape) or varies(*x.shape[1:], *weight.shape):
        raise Unsupported("it is a library call")

    def each(setting: Any) -> list[int]:
        listed = list(setting) if isinstance(setting, list) else [setting]
        known(*listed)
        return listed * (rank // len(listed))

    if isinstance(padding, str):
        spans = [
            step * (size - 1) * (padding == "same") for step, size in zip(each(dilation), weight.shape[2:], strict=True)
        ]
        padding = [span // 2 for span in spans]
    if not transposed:
        x, before = _without_zeros_round(x)
        padding = [own + more for own, more in zip(each(padding), before, strict=True)]
    slides = tuple(itertools.starmap(Slide, zip(each(stride), each(padding), each(dilation), strict=True)))
    return Convolution(out.shape, out.dtype, x, weight, bias, slides, groups, transposed)


def _without_zeros_round(x: Node) -> tuple[Node, Sequence[int]]:
    """And how many stood before each spatial dimension. A convolution reads zeros beyond its input in any case."""
    padded = build.uncopied(x)
    if isinstance(padded, Assemble) and isinstance(padded.background, Constant) and padded.background.number == 0:
        piece = padded.pieces[0]
        if (
            len(padded.pieces) == 1
            and piece.node.shape[:2] == x.shape[:2]
            and piece.node.numel
            and piece.node.dtype == x.dtype
        ):
            return piece.node, piece.start[2:]
    return x, [0] * (len(x.shape) - 2)


@lowers("conv1d conv2d conv3d")
def plain_convolution(out: Result, x: Node, weight: Node, *rest: Any) -> Node:
    given: tuple[Any, ...] = rest + (None, 1, 0, 1, 1)[len(rest) :]
    bias, stride, padding, dilation, groups = given
    return convolution(out, x, weight, bias, stride, padding, dilation, False, 0, groups)


@lowers("conv_transpose1d conv_transpose2d conv_transpose3d")
def transposed_convolution(out: Result, x: Node, weight: Node, *rest: Any) -> Node:
    given: tuple[Any, ...] = rest + (None, 1, 0, 0, 1, 1)[len(rest) :]
    bias, stride, padding, extra, groups, dilation = given
    return convolution(out, x, weight, bias, stride, padding, dilation, True, extra, groups)


lowers("_int_mm _scaled_mm _grouped_mm transformers::grouped_mm_fallback")(optional)
