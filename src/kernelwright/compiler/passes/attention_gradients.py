"""The gradients of attention under a mask or a bias, as sums that skip what the mask hides at the ends of each row.

The forward pass stays the library's, which has saved the logarithm of each softmax's divisor.
"""

import math
from dataclasses import replace
from typing import Any

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import PackedAttention, Scores
from kernelwright.compiler.ir.dtypes import HALVES
from kernelwright.compiler.ir.graph import Call, Graph, Node, dim_axes, own_index
from kernelwright.compiler.ir.index import expr, ravel
from kernelwright.compiler.ir.rebuild import Rebuilder, viewed
from kernelwright.compiler.passes.base import Context, graph_pass

NOTE = "the gradients of masked attention skip the keys that are hidden"
KINDS = ("flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
OPS = {f"aten._scaled_dot_product_{each}_backward.default" for each in KINDS}
MAX_FEATURES, LOG2_E = 256, math.log2(math.e)


@graph_pass("attention gradients", measured=True, by_default=False, fixed_sizes=True, needs=lambda target: target.mma)
def write_out_attention_gradients(graph: Graph, context: Context) -> Graph:
    calls = [node for node in graph.nodes() if isinstance(node, Call) and node.function in OPS]
    readers = graph.readers() if calls else {}
    found = {call: given for call in calls if (given := _arguments(call)) and all(map(_is_of_operand, readers[call]))}
    if not found:
        return graph
    return _Writer(replace(graph, effects=[each for each in graph.effects if each not in found]), set(found)).run()


def _is_of_operand(reader: Node | None) -> bool:
    return isinstance(reader, Call) and reader.function == "operator.getitem" and reader.args[1] < 3


def _arguments(call: Call) -> dict[str, Any] | None:
    """By name, if kernels can do it."""
    schema = getattr(torch.ops.aten, call.function.split(".")[1]).default._schema
    given = dict(zip((each.name.rstrip("_") for each in schema.arguments), call.args, strict=False)) | call.kwargs
    given["bias"] = given.get("attn_bias") or given.get("attn_mask")
    tensors = [given[name] for name in ("grad_out", "query", "key", "value", "out", "logsumexp", "bias")]
    if not all(each and each.shape for each in tensors) or given["dropout_p"] != 0 or given.get("is_causal"):
        return None
    is_plain = given["query"].dtype in HALVES and not isinstance(given.get("scale"), Node)
    return given if is_plain and max(each.shape[-1] for each in tensors[:4]) <= MAX_FEATURES else None


def gradient_terms(logarithm: Node, scale: float, mean: Node | None = None, bias: Node | None = None) -> Node:
    """Each weight of a softmax, from its divisor's logarithm. Or else its score's gradient.

    `mean` is the weighted mean of the weights' own gradients, which are the second product.
    """
    space = logarithm.shape
    both = Scores((2, *space), torch.float32)
    scores, products = (build.reindex(both, space, [expr(at), *own_index(space)]) for at in (0, 1))
    if bias:
        logits = build.add(build.mul(scores, scale), bias)
        weights = build.apply("exp2", build.mul(build.sub(logits, logarithm), LOG2_E))
        weights = build.where(build.apply("eq", logits, -math.inf), 0, weights)
    else:
        weights = build.apply("exp2", build.sub(build.mul(scores, scale * LOG2_E), build.mul(logarithm, LOG2_E)))
    return build.mul(build.mul(weights, build.sub(products, mean)), scale) if mean else weights


class _Writer(Rebuilder):
    def __init__(self, old: Graph, calls: set[Call]) -> None:
        super().__init__(old)
        self.calls = calls
        self.shared: dict[object, Any] = {}

    def replace(self, old: Node, copy: Node) -> Node:
        if not (isinstance(old, Call) and isinstance(copy, Call) and old.operands and old.operands[0] in self.calls):
            return copy
        self.note(NOTE)
        given = _arguments(copy.args[0])
        assert given and copy.strides
        return self.laid_out(self.gradient(given, copy.args[1], copy), copy.strides)

    def gradient(self, given: dict[str, Any], of: int, like: Node) -> Node:
        """Of the queries, the keys or the values."""
        batch, heads, queries, features = given["query"].shape
        counts = (queries, given["key"].shape[2])[:: -1 if of else 1]
        row, head, column = own_index(space := (batch * counts[0], heads, counts[1]))
        query, key = (row % counts[0], column)[:: -1 if of else 1]
        at = [row // counts[0], head, query]

        def by_rows(name: str) -> Node:
            _, own_heads, count, width = given[name].shape
            row, head, feature = own_index(shape := (batch * count, heads, width))
            return build.reindex(given[name], shape, [row // count, head // (heads // own_heads), row % count, feature])

        if (out := given["out"]) not in self.shared:
            mean = build.reduce("sum", build.mul(given["grad_out"], out), [3])
            logarithm = build.narrow(build.reshape(given["logsumexp"], given["logsumexp"].shape[:3]), 2, 0, queries)
            self.shared[out] = (
                logarithm,
                build.stored(build.reshape(mean, mean.shape[:3])),
            )
        logarithm, mean = (build.reindex(each, space, at) for each in self.shared[out])
        bias = build.expand(given["bias"], (batch, heads, queries, given["key"].shape[2]))
        scale = features**-0.5 if given.get("scale") is None else given["scale"]
        terms = gradient_terms(logarithm, scale, mean if of < 2 else None, build.reindex(bias, space, [*at, key]))
        q, k, v, upstream = map(by_rows, ("query", "key", "value", "grad_out"))
        (a, b, values), second = [((q, k, k), (upstream, v)), ((k, q, q), (v, upstream)), ((k, q, upstream), ())][of]
        skipped, unseen = self.ends(bias, 2 if of else 3)
        seen = build.sub(counts[1], unseen)
        owner = build.position(space[:1], own_index(space[:1])[0] // counts[0])
        first = build.position([batch], own_index([batch])[0] * counts[1])
        total: Node = PackedAttention(
            *((*space[:2], values.shape[2]), like.dtype, a, b, None, values, owner, first, seen, 1.0, counts[0]),
            softmax="none",
            skipped=skipped,
            logits=terms,
            second=second,
        )
        total = build.reshape(total, (batch, counts[0], like.shape[1], heads // like.shape[1], like.shape[3]))
        total = build.copy(build.reduce("sum", total, [3]), like.dtype) if heads > like.shape[1] else total
        return build.permute(build.reshape(total, (batch, counts[0], like.shape[1], like.shape[3])), [0, 2, 1, 3])

    def ends(self, bias: Node, dim: int) -> list[Node]:
        """For each line along `dim`, how many places are hidden at its start and at its end."""
        source, index = viewed(bias)
        if (key := (source, *index, dim)) not in self.shared:
            offset = ravel(index, self.graph.strides(source))
            shape = [
                axis.extent if axis in offset.axes or at == dim else 1 for at, axis in enumerate(dim_axes(bias.shape))
            ]
            is_hidden = build.apply("eq", build.reindex(bias, shape, own_index(shape)), -math.inf)
            place = build.position(shape, own_index(shape)[dim])
            distances = place, build.sub(shape[dim] - 1, place)
            ends = (build.reduce("min", build.where(is_hidden, shape[dim], each), [1, dim]) for each in distances)
            lines = [1 if at in (1, dim) else size for at, size in enumerate(bias.shape)]
            self.shared[key] = [build.reshape(build.expand(each, lines), [math.prod(lines)]) for each in ends]
        return self.shared[key]
