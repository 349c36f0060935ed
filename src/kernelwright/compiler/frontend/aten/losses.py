"""Loss functions."""

from typing import Any

import torch

from kernelwright.compiler.frontend.aten.activations import log_sigmoid
from kernelwright.compiler.frontend.aten.gathers import gather, gather_at
from kernelwright.compiler.frontend.aten.pointwise import negative
from kernelwright.compiler.frontend.aten.registry import Result, known, lowers
from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.build import add, apply, cast, clamp, div, less, mul, reduce, reshape, sub, where
from kernelwright.compiler.ir.dtypes import compute_type
from kernelwright.compiler.ir.graph import Node

NONE, MEAN, SUM = range(3)  # ATen's codes for `reduction`


def _reduced(losses: Node, reduction: int) -> Node:
    if reduction == NONE:
        return losses
    total = reshape(reduce("sum", losses, range(len(losses.shape))), ())
    return div(total, losses.numel) if reduction == MEAN else total


def _promoted(out: Result, *operands: Any) -> list[Any]:
    return [None if each is None else cast(each, compute_type(out.dtype)) for each in operands]


@lowers("mse_loss")
def squared_error(out: Result, x: Node, target: Node, reduction: int = MEAN) -> Node:
    gap = sub(*_promoted(out, x, target))
    return _reduced(mul(gap, gap), reduction)


@lowers("smooth_l1_loss")
def smooth_l1(out: Result, x: Node, target: Node, reduction: int = MEAN, beta: float = 1.0) -> Node:
    known(beta)
    gap = apply("abs", sub(*_promoted(out, x, target)))
    return _reduced(
        where(less(gap, beta), mul(mul(gap, gap), 0.5 / beta), sub(gap, beta / 2)) if beta else gap, reduction
    )


lowers("huber_loss")(lambda out, x, y, reduction=MEAN, delta=1.0: mul(smooth_l1(out, x, y, reduction, delta), delta))


@lowers("binary_cross_entropy_with_logits")
def logistic(out: Result, x: Node, y: Node, weight: Any = None, positive: Any = None, reduction: int = MEAN) -> Node:
    x, y, weight, positive = _promoted(out, x, y, weight, positive)
    likelihood = log_sigmoid(x) if positive is None else mul(log_sigmoid(x), add(mul(sub(positive, 1), y), 1))
    losses = sub(mul(sub(1, y), x), likelihood)
    return _reduced(losses if weight is None else mul(losses, weight), reduction)


@lowers("binary_cross_entropy")
def binary_cross_entropy(out: Result, x: Node, y: Node, weight: Any = None, reduction: int = MEAN) -> Node:
    x, y, weight = _promoted(out, x, y, weight)
    are_chances = [apply("and", apply("le", 0, each), apply("le", each, 1)) for each in (x, y)]
    out.require(apply("and", *are_chances), "all elements of input and target should be between 0 and 1")
    miss, hit = (clamp(each, -100, None) for each in (apply("log1p", negative(x)), apply("log", x)))
    losses = sub(mul(sub(y, 1), miss), mul(y, hit))
    return _reduced(losses if weight is None else mul(losses, weight), reduction)


@lowers("nll_loss_forward nll_loss2d_forward")
def likelihood(out: Result, x: Node, target: Node, weight: Any, reduction: int, ignored: int) -> tuple[Node, Node]:
    known(ignored)
    target = cast(target, torch.int64)
    counted = apply("ne", target, ignored)
    classes = where(counted, target, 0)
    dim = min(1, len(x.shape) - 1)
    column = (*x.shape[:dim], 1, *x.shape[dim + 1 :])
    losses = negative(reshape(gather(Result(column, x.dtype), x, dim, reshape(classes, column)), target.shape))
    weights = (
        build.full(target.shape, 1, losses.dtype) if weight is None else gather_at(weight, target.shape, [classes])
    )
    losses = where(counted, losses if weight is None else mul(losses, weights), 0)
    total_weight = _reduced(where(counted, weights, 0), SUM)
    return div(_reduced(losses, SUM), total_weight) if reduction == MEAN else _reduced(losses, reduction), total_weight
