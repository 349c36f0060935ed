"""A norm between two GEMMs needs no kernel of its own.

RMSNorm and LayerNorm give `r * (x - mean) * g + b`, where `r` and the mean belong to a row. Multiplied by W, that is
`r * ((x * g) @ W - mean * (g @ W)) + b @ W`. So the GEMM that makes x also stores `x * g`, and the sums of x and of
its squares over runs of columns. The GEMMs after it add those up, and correct their own sums. No weight is copied.

Only for bf16, in which `x * g` has the range of fp32. Rounding it loses as much as PyTorch does in rounding x.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.build import add, apply, mul, sub
from kernelwright.compiler.ir.contractions import Matmul
from kernelwright.compiler.ir.graph import Constant, Gather, Graph, Map, Node, Reduce, Reindex, changed, own_index
from kernelwright.compiler.ir.index import dense_strides, expr, ravel
from kernelwright.compiler.ir.rebuild import Rebuilder, viewed
from kernelwright.compiler.ir.sizes import varies

NOTE = "norms are done by the GEMMs before and after them"
RUNS, FEW_RUNS, MOST_RUNS = (32, 64, 128, 256), 16, 32
MOST_STEPS = 24
CONSTANT_ROW = 2.0**-20
"""A variance below this share of the mean square is rounding error, and far below what bf16 can hold."""


@dataclass(eq=False)
class _Norm:
    """`steps` lead from `(x - mean) * r`, or from `x * r`, to the result."""

    x: Node
    squares: Reduce
    factor: Node
    """r, for each row."""
    is_centred: bool
    steps: list[tuple[str, Node]] = field(default_factory=list)

    @property
    def is_shifted(self) -> bool:
        return any(op == "add" for op, _ in self.steps)

    @property
    def run(self) -> int:
        """Short runs leave more tiles to choose from, and long ones less to add up. 0 if none suits."""
        width = self.x.shape[-1]
        fitting = [each for each in RUNS if width % each == 0 and width <= MOST_RUNS * each]
        return next((each for each in fitting if width <= FEW_RUNS * each or each > 64), max(fitting, default=0))


def _keeps_rows(node: Node) -> bool:
    """Whether it is a reshape that leaves the last dimension alone."""
    if not isinstance(node, Reindex) or (node.numel, node.shape[-1:]) != (node.source.numel, node.source.shape[-1:]):
        return False
    theirs, ours = dense_strides(node.source.shape), dense_strides(node.shape)
    return ravel(node.index, theirs) == ravel(own_index(node.shape), ours)


def _plain(node: Node) -> Node:
    """Before any copies, and any casts between bf16 and fp32."""
    while isinstance(node, Map) and node.op in ("copy", "cast"):
        if not {node.dtype, node.arguments[0].dtype} <= {torch.bfloat16, torch.float32}:
            break
        node = node.arguments[0]
    return node


def _of_rows(node: Node) -> Node | None:
    """What it spreads along each row."""
    spreads = isinstance(node, Reindex) and list(node.index) == [*own_index(node.shape)[:-1], expr(0)]
    return node.source if isinstance(node, Reindex) and spreads and node.source.shape == (*node.shape[:-1], 1) else None


def _only_sum(node: Node) -> Reduce | None:
    """The sum along rows from which it follows, with constants alone."""
    while isinstance(node, Map) and len(others := {x for x in node.arguments if not isinstance(x, Constant)}) == 1:
        (node,) = others
    is_sum = isinstance(node, Reduce) and (node.kind, node.dims) == ("sum", (len(node.shape) - 1,))
    return node if isinstance(node, Reduce) and is_sum and node.dtype == torch.float32 else None


def _normalised(centred: Node, spread: Node) -> _Norm | None:
    if not (factor := _of_rows(spread)) or not (squares := _only_sum(factor)):
        return None
    square, plain = _plain(squares.source), _plain(centred)
    if not isinstance(square, Map) or square.op != "mul" or set(map(_plain, square.arguments)) != {plain}:
        return None
    match plain:
        case Map(op="sub", arguments=(x, mean)) if _is_mean(_of_rows(mean), x):
            is_rounded = any(each.dtype == torch.bfloat16 and _plain(each) is _plain(x) for each in (x, *x.operands))
            return _Norm(x, squares, factor, True) if is_rounded else None
    return _Norm(centred, squares, factor, False)


def _is_mean(node: Node | None, x: Node) -> bool:
    match node and _plain(node):
        case Map(op="div", arguments=(Reduce() as total, Constant(number=count))):
            return _only_sum(total) is total and _plain(total.source) is _plain(x) and count == x.shape[-1]
    return False


def _norm_of(node: Node, depth: int = 0) -> _Norm | None:
    node = _plain(node)
    if not isinstance(node, Map) or node.op not in ("mul", "add") or depth > 4:
        return None
    for ours, other in (node.arguments, node.arguments[::-1]):
        if node.op == "mul" and (norm := _normalised(ours, other)):
            return norm
        if _varies_little(other) and (norm := _norm_of(ours, depth + 1)):
            norm.steps.append((node.op, other))
            return norm
    return None


def _varies_little(node: Node, by_column: bool = False) -> bool:
    """Whether it is arithmetic on broadcasts; or on those that are the same in every row."""
    if isinstance(node, Map):
        return all(_varies_little(each, by_column) for each in node.arguments)
    if not isinstance(node, Reindex):
        return isinstance(node, Constant)
    used, (*rows, column) = set().union(*(each.axes for each in node.index)), own_index(node.shape)
    unused = [used.isdisjoint(each.axes) for each in rows if each.axes]
    return bool(used & column.axes) and (all(unused) if by_column else any(unused))


def _terms(node: Node) -> list[Node]:
    """The nearest nodes from which it follows element by element."""
    found = [node]
    for each in itertools.islice(found, MOST_STEPS):
        found += each.operands if isinstance(each, Map) or _keeps_rows(each) else ()
    return found


def _follows(node: Node, suits: Callable[[Matmul], bool]) -> bool:
    """Whether an epilogue can compute it."""
    return any(isinstance(x, Matmul) and x.flat_shape[::2] == (1, node.shape[-1]) and suits(x) for x in _terms(node))


def fold_norms(graph: Graph, suits: Callable[[Matmul], bool]) -> Graph:
    """Each norm that follows a GEMM that `suits`, and that is read by others. It may also be their residual."""
    readers, norms, after = graph.readers(), dict[Node, _Norm](), dict[Node, Node]()

    def is_consumer(reader: Node | None, node: Node) -> bool:
        is_own = isinstance(reader, Matmul) and reader.a is node and node not in reader.operands[1:]
        return isinstance(reader, Matmul) and is_own and node.shape[0] == 1 and suits(reader)

    def ends(node: Node) -> list[tuple[Node | None, Node]]:
        """Its readers beyond reshapes and casts, each with what it reads."""
        passing = {x for x in readers[node] if x and (_keeps_rows(x) or (_plain(x) is _plain(node)))}
        return [*((x, node) for x in readers[node] - passing), *(end for x in passing for end in ends(x))]

    operands = (each.a for each in graph.nodes() if isinstance(each, Matmul) and suits(each))
    for result in dict.fromkeys(viewed(each)[0] if _keeps_rows(each) else each for each in operands):
        norm = _norm_of(result)
        if not norm or varies(result.shape[-1]) or result.shape[-1] <= RUNS[-1] or not norm.run:
            continue
        if (norm.is_centred or norm.is_shifted) and not all(_varies_little(x, by_column=True) for _, x in norm.steps):
            continue  # each sample would need its own products with the weights
        consumers = {x for x, read in ends(result) if x and is_consumer(x, read)}
        others = [x for x, _ in ends(result) if x not in consumers]
        if _follows(norm.x, suits) and all(isinstance(x, Map) and _follows(x, suits) for x in others):
            norms[result], after = norm, after | dict.fromkeys(consumers, result)
    return _Folder(graph, norms, after).run() if after else graph


class _Folder(Rebuilder):
    def __init__(self, old: Graph, norms: dict[Node, _Norm], after: dict[Node, Node]) -> None:
        super().__init__(old)
        self.norms, self.after = norms, {matmul: norms[result] for matmul, result in after.items()}
        self.scaled: dict[_Norm, Node] = {}
        self.partials: dict[_Norm, list[Node]] = {}
        terms = (each for norm in norms.values() for each in _terms(norm.x))
        self.lookups = {each for each in terms if isinstance(each, Gather)}
        """Such as embeddings. An epilogue cannot check an index, so they are stored."""
        self.note(NOTE)

    def replace(self, old: Node, copy: Node) -> Node:
        if norm := self.norms.get(old):
            return self.begun(norm, old)
        if isinstance(copy, Matmul) and old in self.after:
            return self.corrected(self.after[old], copy)
        return build.stored(copy) if old in self.lookups else copy

    def stepped(self, value: Node, norm: _Norm, ops: tuple[str, ...], in_one_row: bool = False) -> Node:
        for op, operand in (each for each in norm.steps if each[0] in ops):
            new = self.new[operand]
            first = [expr(0)] * (len(new.shape) - 1)
            value = apply(
                op,
                value,
                build.reindex(new, new.shape[-1:], [*first, *own_index(new.shape[-1:])]) if in_one_row else new,
            )
        return value

    def begun(self, norm: _Norm, result: Node) -> Node:
        """Makes what the earlier GEMM stores, and gives the norm's result for a later epilogue to compute."""
        x = self.new[norm.x]
        cut = build.reshape(x, (x.numel // x.shape[-1], x.shape[-1] // norm.run, norm.run))
        self.scaled[norm] = build.copy(self.stepped(x, norm, ("mul",)), torch.bfloat16)
        self.partials[norm] = [build.reduce("sum", each, [2]) for each in [mul(cut, cut), cut][: 1 + norm.is_centred]]
        self.graph.origins |= dict.fromkeys(self.partials[norm], "run_sums") | {self.scaled[norm]: "scaled"}
        centred = sub(x, self.mean(norm, x.shape)) if norm.is_centred else x
        return build.copy(self.stepped(mul(centred, self.factor(norm, x.shape)), norm, ("mul", "add")), result.dtype)

    def total(self, norm: _Norm, which: int, shape: tuple[int, ...]) -> Node:
        """At every element of a row, and anew for each use, so that it gets no kernel. An epilogue adds it up once."""
        partial = self.partials[norm][which]
        *at, _, run = own_index(space := (*shape, partial.shape[1]))
        spread = build.reindex(partial, space, [ravel(at, dense_strides(shape[:-1])), run, expr(0)])
        return build.reshape(build.reduce("sum", spread, [len(shape)], window=True), shape)

    def mean(self, norm: _Norm, shape: tuple[int, ...]) -> Node:
        return mul(self.total(norm, 1, shape), 1 / norm.x.shape[-1])

    def factor(self, norm: _Norm, shape: tuple[int, ...]) -> Node:
        def squares() -> Node:
            total = self.total(norm, 0, shape)
            return sub(total, mul(self.mean(norm, shape), self.total(norm, 1, shape))) if norm.is_centred else total

        def from_squares(node: Node) -> Node:
            if isinstance(node, Map):
                return Map(shape, node.dtype, node.op, tuple(map(from_squares, node.arguments)))
            return squares() if node is norm.squares else changed(node, shape=shape)

        if not norm.is_centred:
            return from_squares(norm.factor)
        is_constant = apply("le", squares(), mul(self.total(norm, 0, shape), CONSTANT_ROW))
        return build.where(is_constant, 0, from_squares(norm.factor))

    def corrected(self, norm: _Norm, matmul: Matmul) -> Node:
        def by_weights(start: float, ops: tuple[str, ...]) -> Node:
            row = self.stepped(build.full(matmul.b.shape[2:], start, torch.float32), norm, ops, in_one_row=True)
            return build.reshape(build.reduce("sum", mul(matmul.b, row), [2]), shape[2:])

        shape = matmul.flat_shape
        centre = build.stored(by_weights(1, ("mul",))) if norm.is_centred else None
        shift = by_weights(0, ("mul", "add")) if norm.is_shifted else None
        bias = build.stored(add(shift, matmul.bias) if matmul.bias else shift) if shift else matmul.bias
        a = build.reshape(self.scaled[norm], matmul.a.shape)
        total = build.reshape(changed(matmul, a=a, bias=None), shape)
        total = sub(total, mul(self.mean(norm, shape), centre)) if centre else total
        total = mul(total, self.factor(norm, shape))
        return build.copy(build.reshape(add(total, bias) if bias else total, matmul.shape), matmul.dtype)
