"""Attention skips the keys that an argument's mask hides. Their NaNs reach PyTorch's result, and so must reach ours."""

import math

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Attention, Scores
from kernelwright.compiler.ir.graph import Graph, Map, Node, changed, dim_axes, own_index, reachable
from kernelwright.compiler.ir.index import expr, unravel
from kernelwright.compiler.ir.rebuild import Hoister, viewed
from kernelwright.compiler.passes.base import Context, graph_pass
from kernelwright.compiler.passes.input_masks import Flag, InputMasks, run_along
from kernelwright.compiler.passes.masks import mask_over


@graph_pass("hidden keys", exact=True)
def pass_on_hidden_nans(graph: Graph, context: Context) -> Graph:
    found = [x for x in graph.nodes() if isinstance(x, Attention) and (x.hidden or x.shown or x.adds_mask)]
    if context.generates or not found:
        return graph
    masks = InputMasks(graph, context.weights)
    shown = {node: flag for node in found if (flag := masks.shown_keys(node) or _weighted_keys(masks, node))}
    return _Spoiler(graph, masks, shown).run() if shown else graph


def _weighted_keys(masks: InputMasks, node: Attention) -> Flag | None:
    """With no softmax, those whose weight a mask leaves for some query."""
    if node.softmax != "none" or not (found := mask_over(node.logits, 0)) or found[0] not in masks:
        return None
    mask, hides = found
    return masks.flag(build.apply("not", mask) if hides else mask, any_along=1)


class _Spoiler(Hoister):
    def __init__(self, old: Graph, masks: InputMasks, shown: dict[Attention, Flag]) -> None:
        super().__init__(old)
        self.masks, self.shown = masks, shown

    def replace(self, old: Node, copy: Node) -> Node:
        if not isinstance(old, Attention) or old not in self.shown:
            return copy
        assert isinstance(copy, Attention)
        is_spoilt = self.spoils(old, build.permute(copy.values, [0, 2, 1]), [1])
        if old.adds_mask or not self.replaces_scores(old):
            is_spoilt = build.apply("or", is_spoilt, self.spoils(old, copy.b, [1, 2]))
        is_spoilt = build.reshape(build.expand(is_spoilt, (*old.a.shape[:2], old.values.shape[1])), old.shape)
        copy = changed(copy)  # after the test, so that the choice can be its epilogue
        self.graph.layouts |= {copy: self.old.layouts[old]} if old in self.old.layouts else {}
        return build.copy(build.where(is_spoilt, math.nan, copy), old.dtype)

    def replaces_scores(self, node: Attention) -> bool:
        """As `masked_fill` does, which drops a hidden key's NaN."""
        choices = (x for x in reachable([node.logits], self.masks.early) if isinstance(x, Map) and x.op == "where")
        masked = (each for each in choices if each.arguments[0] in self.masks)
        return any(isinstance(x, Scores) for x in reachable(masked, self.masks.early))

    def spoils(self, node: Attention, rows: Node, dims: list[int]) -> Node:
        """Whether (batch, keys, features) has a NaN along `dims`, or an infinity that no query sees."""
        flag, (batch, keys, features) = self.shown[node], rows.shape
        heads = run_along(dim_axes(rows.shape)[0], [*viewed(rows)[1], flag.index])
        group, key, feature = own_index(shape := (batch // heads, keys, features))
        rows = build.rounded(build.reindex(rows, shape, [group * heads, key, feature]))
        at = flag.index.substitute(dict(zip(dim_axes(node.logits.shape), [group * heads, expr(0), key], strict=True)))
        is_shown = build.reindex(self.hoisted(flag.node), shape, unravel(at, flag.node.shape))
        size = build.apply("abs", rows)
        is_harmless = build.where(is_shown, build.apply("le", size, math.inf), build.less(size, math.inf))
        found = build.reduce("max", build.apply("not", is_harmless), dims)
        head, *rest = own_index(whole := (batch, *found.shape[1:]))
        return build.reindex(found, whole, [head // heads, *rest])
