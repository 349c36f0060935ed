"""A matrix times a vector leaves out the weights that a ReLU or a threshold makes needless.

Those are the rows that meet a zero of the vector, or whose sums are only multiplied by a zero.
"""

from kernelwright.compiler import build
from kernelwright.compiler.contractions.nodes import Matmul
from kernelwright.compiler.graph import Graph, Input, Map, Node, dim_axes
from kernelwright.compiler.index import ravel
from kernelwright.compiler.rewrites.masks import masking, number_in, past_copies
from kernelwright.compiler.rewrites.rebuild import Rebuilder, viewed
from kernelwright.compiler.rewrites.structure import operands_of

NOTE = "weights that only meet zeros are not read"
LEAST_ROW, MAX_DEPTH = 64, 4


def skip_zeros(graph: Graph) -> Graph:
    applies = any(isinstance(node, Matmul) and _sides(node) for node in graph.nodes())
    return _Skipper(graph).run() if applies else graph


def _is_often_zero(node: Node, depth: int = MAX_DEPTH) -> bool:
    op, operands = operands_of(past_copies(node, casts=True), "mul", "maximum")
    if masking(node, 0) or (op == "maximum" and 0 in map(number_in, operands)):
        return True
    return op == "mul" and depth > 0 and any(_is_often_zero(each, depth - 1) for each in operands)


def _sides(node: Matmul) -> tuple[Node, Node, bool] | None:
    """The vector, the matrix, and whether each sum's weights are neighbours in memory."""
    for vector, matrix in ((node.left, node.right), (node.right, node.left)):
        source, index = viewed(matrix)
        if vector.shape[:2] == (1, 1) and isinstance(source, Input) and min(matrix.shape[1:]) >= LEAST_ROW:
            return vector, matrix, ravel(index, source.strides or ()).stride(dim_axes(matrix.shape)[2]) == 1
    return None


class _Skipper(Rebuilder):
    def __init__(self, old: Graph) -> None:
        super().__init__(old)
        self.readers = old.readers()

    def replace(self, old: Node, copy: Node) -> Node:
        if not isinstance(copy, Matmul) or copy.hidden or not (sides := _sides(copy)):
            return copy
        vector, matrix, by_sums = sides
        factor = self.only_factor(old) if by_sums else vector
        if not factor or not _is_often_zero(factor):
            return copy
        self.note(NOTE)
        needed = build.reshape(build.apply("ne", factor, 0), (1, factor.numel, 1) if by_sums else vector.shape)
        weights = Map(matrix.shape, matrix.dtype, "if_needed", (build.expand(needed, matrix.shape), matrix))
        total = build.reduce("sum", build.mul(vector, weights), [2], window=True)
        total = build.reshape(total, copy.flat_shape)
        return build.copy(build.reshape(build.add(total, copy.bias) if copy.bias else total, copy.shape), copy.dtype)

    def only_factor(self, old: Node) -> Node | None:
        """What the sums are multiplied by, if it is known before them and nothing else reads them."""
        match list(self.readers[old]):
            case [Map(op="copy" | "cast") as copy] if copy.dtype.is_floating_point:
                return self.only_factor(copy)
            case [Map(op="mul", arguments=pair)]:
                factors = (past_copies(each, casts=True) for each in pair)
                return next((self.new[each] for each in factors if each in self.new), None)
        return None
