"""Rewrites from graph to graph."""

from collections.abc import Sequence

from kernelwright.compiler.graph import Graph
from kernelwright.compiler.rewrites.attention import fuse_attention
from kernelwright.compiler.rewrites.calls import write_out_calls
from kernelwright.compiler.rewrites.chains import reassociate_chains
from kernelwright.compiler.rewrites.chunks import scan_chunks
from kernelwright.compiler.rewrites.complex_parts import split_complex
from kernelwright.compiler.rewrites.maxima import shorten_pools
from kernelwright.compiler.rewrites.positions import fold_positions
from kernelwright.compiler.rewrites.recurrences import roll_loops
from kernelwright.compiler.rewrites.selection import count_ranks, narrow_selections
from kernelwright.compiler.rewrites.siblings import merge_siblings
from kernelwright.compiler.rewrites.structure import use_structure
from kernelwright.compiler.rewrites.sums import move_sums
from kernelwright.compiler.rewrites.transforms import bare_transforms

__all__ = ["TECHNIQUES", "fuse_attention", "merge_siblings", "reassociate", "roll_loops", "with_techniques"]

TECHNIQUES = {
    "complex": split_complex,
    "calls": write_out_calls,
    "chunks": scan_chunks,
    "chains": reassociate_chains,
    "ranks": count_ranks,
    "selection": narrow_selections,
    "transforms": bare_transforms,
}
"""Rewrites that may lose to what they replace, so that the tuner tries each plan without them."""


def with_techniques(graph: Graph, without: Sequence[str]) -> tuple[Graph, list[str]]:
    """Also the names of those that applied."""
    used: list[str] = []
    for name, rewrite in TECHNIQUES.items():
        if name not in without and (changed := rewrite(graph)).rewrites != graph.rewrites:
            graph, used = changed, [*used, name]
    return graph, used


def reassociate(graph: Graph) -> Graph:
    return use_structure(shorten_pools(move_sums(fold_positions(graph))))
