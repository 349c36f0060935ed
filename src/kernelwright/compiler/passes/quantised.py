"""`_scaled_mm` and `_int_mm`. Tensor cores take the codes as they are, and a CPU multiplies their values in float32."""

from typing import Any

import torch

from kernelwright.compiler.frontend.aten import fp8
from kernelwright.compiler.frontend.aten.registry import Unsupported
from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.build import cast, reshape
from kernelwright.compiler.ir.contractions import Matmul, QuantisedMatmul
from kernelwright.compiler.ir.dtypes import HALVES
from kernelwright.compiler.ir.graph import Graph, Node
from kernelwright.compiler.ir.sizes import varies
from kernelwright.compiler.passes.base import Context, graph_pass
from kernelwright.compiler.passes.formulas import Formulas, Site

EXACT_TERMS = 1024
"""So many products of int8 numbers sum exactly in float32."""
FORMULAS = Formulas()


@graph_pass("quantised matmuls", exact=True, needs=lambda target: target.mma)
def offer_quantised_matmuls(graph: Graph, context: Context) -> Graph:
    return FORMULAS.written_out(graph, context.target, "")


@graph_pass("widened matmuls", measured=True, needs=lambda target: target.is_cpu)
def widen_quantised_matmuls(graph: Graph, context: Context) -> Graph:
    return FORMULAS.written_out(graph, context.target, "multiplies its operands' values in float32")


def _sides(a: Node, b: Node) -> tuple[Node, Node]:
    return reshape(a, (1, *a.shape)), reshape(build.permute(b, [1, 0]), (1, *b.shape[::-1]))


@FORMULAS.of("_int_mm")
def integer_matmul(site: Site, a: Node, b: Node) -> Node:
    if (a.dtype, b.dtype) != (torch.int8, torch.int8) or varies(depth := a.shape[1]):
        raise Unsupported("its operands are not int8, or its depth is dynamic")
    if not site.target.is_cpu:
        return QuantisedMatmul(site.shape, site.dtype, *_sides(a, b), None, (a.dtype, b.dtype))
    parts = -(-depth // EXACT_TERMS)
    terms = -(-depth // parts)

    def in_parts(side: Node) -> Node:
        padded = build.pad(cast(side, torch.float32), [0, 0, 0], [0, 0, parts * terms - depth], 0)
        return build.permute(reshape(padded, (side.shape[1], parts, terms)), [1, 0, 2])

    left, right = map(in_parts, _sides(a, b))
    return build.reduce("sum", cast(Matmul((parts, *site.shape), torch.float32, left, right, None), torch.int32), [0])


@FORMULAS.of("_scaled_mm")
def scaled_matmul(site: Site, a: Any, b: Any, a_scale: Node, b_scale: Node, *rest: Any, **named: Any) -> Node:
    given = dict(zip(("bias", "scale_result", "out_dtype", "use_fast_accum"), rest, strict=False)) | named
    bias, scales, kinds = given.get("bias"), (a_scale, b_scale), (a.dtype, b.dtype)
    a, b = fp8.known_codes(a), fp8.known_codes(b)
    is_plain = site.dtype in (torch.float32, *HALVES) and all(each.dtype == torch.float32 for each in scales)
    if not (a and b and is_plain and set(kinds) <= set(fp8.FORMATS)) or given.get("scale_result"):
        raise Unsupported("its result or its scales are of 8 bits too")
    if varies(a.shape[1]) or (bias and bias.shape != site.shape[1:]):
        raise Unsupported("its depth is dynamic, or its bias is no vector")
    is_fast = bool(given.get("use_fast_accum"))
    node = QuantisedMatmul(site.shape, site.dtype, *_sides(a, b), bias, kinds, scales, is_fast)
    if not site.target.is_cpu:
        return node
    if not node.is_scaled_after:
        raise Unsupported("its scales change along the depth")
    left, right = map(fp8.decoded, (node.a, node.b), kinds)
    total = node.scaled(Matmul(site.shape, torch.float32, left, right, None))
    return build.add(total, bias) if bias else total
