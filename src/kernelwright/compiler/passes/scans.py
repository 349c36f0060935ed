"""Running sums whose elements are compared in pairs, as the decays of a recurrence are, are added up in float64.

PyTorch's CPU kernel does so, and so gives equal sums wherever the terms between them are zero. A parallel scan in
float32 does not, and exp(total[i] - total[j]) shows that. Beside the pairs, the scan costs nothing.
"""

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.graph import Assemble, Graph, Map, Node, Reindex, Scan
from kernelwright.compiler.ir.rebuild import Rebuilder
from kernelwright.compiler.passes.base import Context, graph_pass

SPREAD = 8


@graph_pass("wide scans", exact=True, fixed_sizes=True)
def widen_spread_scans(graph: Graph, context: Context) -> Graph:
    sources: dict[Node, set[Node]] = {}
    spread: set[Node] = set()
    for node in graph.nodes():
        if isinstance(node, Scan) and (node.kind, node.dtype) == ("sum", torch.float32):
            sources[node] = {node}
        elif sources and isinstance(node, Map | Reindex | Assemble):
            sources[node] = {scan for each in node.operands for scan in sources.get(each, ())} - spread
            spread |= {scan for scan in sources[node] if node.numel >= SPREAD * scan.numel}
    return _Widener(graph, spread).run() if spread else graph


class _Widener(Rebuilder):
    def __init__(self, old: Graph, scans: set[Node]) -> None:
        super().__init__(old)
        self.scans = scans

    def replace(self, old: Node, copy: Node) -> Node:
        if old not in self.scans or not isinstance(copy, Scan):
            return copy
        wide = Scan(copy.shape, torch.float64, copy.kind, build.cast(copy.source, torch.float64), copy.dim)
        return build.cast(wide, torch.float32)
