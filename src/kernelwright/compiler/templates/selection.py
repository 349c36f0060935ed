"""The algorithms that are worth measuring for a contraction, from all templates."""

import importlib
import pkgutil
from collections.abc import Iterable
from dataclasses import replace

from kernelwright.compiler import templates
from kernelwright.compiler.ir.contractions import Contraction
from kernelwright.compiler.ir.graph import Node, changed
from kernelwright.compiler.ir.sizes import size_hint, varies
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.base import FOR_ANY_SIZES, PROPOSERS, Candidate

FEW_CONTRACTIONS = 4
"""A model with more distinct ones is large."""

for _folder in pkgutil.iter_modules(templates.__path__):
    if _folder.ispkg:
        importlib.import_module(f"{templates.__name__}.{_folder.name}.template")


def candidates_for(node: Contraction, target: Target) -> list[Candidate]:
    """By priority, with those that do not pay. Symbolic sizes count as their hints."""
    if not varies(*node.shape, *node.a.shape, *node.b.shape):
        proposers = (propose for kinds, propose in PROPOSERS if isinstance(node, kinds))
        found = (replace(each, proposer=propose) for propose in proposers for each in propose(node, target))
        return sorted(found, key=lambda each: each.priority)
    example = changed(node, shape=_in_example(node).shape, a=_in_example(node.a), b=_in_example(node.b))
    general = ((each, each.algorithm.with_symbolic_sizes(node, target)) for each in candidates_for(example, target))
    own = [x for kind, propose in FOR_ANY_SIZES if isinstance(node, kind) for x in propose(node, target)]
    return own + [replace(each, algorithm=algorithm) for each, algorithm in general if algorithm]


def _in_example(node: Node) -> Node:
    return Node(tuple(map(size_hint, node.shape)), node.dtype)


def select(candidates: Iterable[Candidate], is_large: bool) -> dict[str, Candidate]:
    """By family. The first is the default."""
    paying = [each for each in candidates if each.pays]
    paying = [each for each in paying if each.is_only] or paying
    if not is_large:
        return {each.family: each for each in paying}
    replaced, kept = {family for each in paying for family in each.replaces}, dict[str, Candidate]()
    for each in sorted(paying, key=lambda each: not each.leads):
        if each.family not in replaced:
            kept.setdefault(each.group or each.family, each)
    return kept
