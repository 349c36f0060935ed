"""The padding before a real FFT and the scaling after its inverse, taken out to fuse with their neighbours."""

from typing import Any

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.graph import Call, Graph, Node, changed
from kernelwright.compiler.ir.rebuild import Rebuilder
from kernelwright.compiler.passes.base import Context, graph_pass

NOTE = "the padding and scaling of FFTs fuse with their neighbours"
FORWARD, INVERSE = "aten.fft_rfft.default", "aten.fft_irfft.default"


@graph_pass("fft", algebraic=True, measured=True, fixed_sizes=True)
def unfuse_ffts(graph: Graph, context: Context) -> Graph:
    applies = any(isinstance(node, Call) and node.function in (FORWARD, INVERSE) for node in graph.nodes())
    return _Stripper(graph).run() if applies else graph


class _Stripper(Rebuilder):
    def replace(self, old: Node, copy: Node) -> Node:
        if not isinstance(copy, Call) or copy.function not in (FORWARD, INVERSE):
            return copy
        made = (self.forward if copy.function == FORWARD else self.inverse)(copy, *copy.args, **copy.kwargs)
        if made:
            self.note(NOTE)
        return made or copy

    def forward(self, call: Call, x: Node, n: Any = None, dim: int = -1, norm: Any = None) -> Node | None:
        if not isinstance(n, int) or not x.shape or not x.dtype.is_floating_point or n <= x.shape[dim]:
            return None
        after = [0] * len(x.shape)
        after[dim] = n - x.shape[dim]
        return changed(call, args=(build.pad(x, [0] * len(after), after, 0), n, dim, norm), kwargs={})

    def inverse(self, call: Call, spectrum: Node, n: Any = None, dim: int = -1, norm: Any = None) -> Node | None:
        if not call.strides or call.dtype.itemsize < 4 or norm not in (None, "backward"):
            return None
        return build.mul(changed(call, args=(spectrum, n, dim, "forward"), kwargs={}), 1 / call.shape[dim])
