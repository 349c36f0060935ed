"""Finds a loop over time in its unrolled steps: each multiplies a state by the same small matrix, then does arithmetic.

Rows of the state never meet, so one kernel can take some rows through every step with the matrix on the chip.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Matmul, Read, Scores
from kernelwright.compiler.ir.dtypes import compute_type
from kernelwright.compiler.ir.folding import past_copies
from kernelwright.compiler.ir.graph import Assemble, Constant, Graph, Map, Node, Reindex, dim_axes, own_index
from kernelwright.compiler.ir.index import Expr, dense_strides, expr, ravel, unravel
from kernelwright.compiler.ir.rebuild import Rebuilder, viewed
from kernelwright.compiler.ir.tiling import Payload
from kernelwright.compiler.passes.base import Context, graph_pass
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.gemm.tiler import Nest, read_through_view
from kernelwright.compiler.templates.recurrent.cuda_config import spreads

NOTE = "a loop over time runs in one kernel"
LEAST_STEPS, MAX_TERMS = 6, 200
MAX_WIDTH, MAX_MATRIX_BYTES = 128, 128 << 10
MAX_GATES, MAX_CACHED_BYTES = 8, 1 << 20
MAX_SPREAD_ROWS = 256
"""With more, a matmul for each step beats a kernel that has no tensor cores."""


@dataclass(frozen=True)
class Recurrence(Payload):
    """Each state has a `first` and a `next`, and there is a `b` for each group of columns that a step reads."""

    roles = ("first", "next", "b")
    kept: tuple[int, ...]
    """The states that are results. `phases` runs over those, and `planes` over the steps."""


class _NoMatch(Exception):
    pass


@dataclass(frozen=True, eq=False)
class _Term:
    """A part of a step: an `op` of other terms, or a leaf."""

    op: str
    node: Node
    parts: tuple["_Term", ...] = ()
    number: int = 0
    """A state's slot, or the first of the product's columns."""


@dataclass
class _Step:
    """What a step's leaves stand for, and its new states. Each is a view in the shape of the state."""

    matmul: Matmul
    states: dict[int, Node]
    given: dict[_Term, Node] = field(default_factory=dict)
    results: list[Node] = field(default_factory=list)
    inside: set[Node] = field(default_factory=set)


def _offset(view: Node) -> tuple[Node, Expr]:
    source, index = viewed(view)
    return source, ravel(index, dense_strides(source.shape))


def _widens(node: Node | None) -> bool:
    """Each op makes its own float32 form of a 16-bit operand, which belongs to no step."""
    return isinstance(node, Map) and node.op == "cast" and node.dtype == compute_type(node.arguments[0].dtype)


def _parts(view: Node) -> list[Node]:
    source, index = viewed(view)
    parts = (build.reindex(each, view.shape, index) for each in source.operands)
    return [_parts(each)[0] if _widens(viewed(each)[0]) else each for each in parts]


class _Loop:
    """Raises _NoMatch if the matmuls are no such steps."""

    def __init__(self, matmuls: list[Matmul], nodes: Sequence[Node]) -> None:
        self.matmuls, self.shape = matmuls, matmuls[0].a.shape
        self.times: dict[Node, int] = {matmul: time for time, matmul in enumerate(matmuls)}
        """The last step that each node follows from."""
        self.made: dict[int, list[Node]] = defaultdict(list)
        for node in nodes:
            if node not in self.times and (times := [self.times[each] for each in node.operands if each in self.times]):
                self.times[node] = max(times)
                self.made[max(times)] += [node] * (isinstance(node, Map) and node.numel == matmuls[0].a.numel)
        self.body = self.pattern()
        self.steps: list[_Step] = []
        for time in range(len(matmuls)):
            if not (step := self.step_at(time)):
                break
            self.steps.append(step)
        if len(self.steps) < LEAST_STEPS:
            raise _NoMatch
        self.moves = {term: self.move(term) for term in self.steps[0].given}
        needs = (*self.steps[0].states.values(), *self.steps[0].given.values())
        if any(each.serial > matmuls[0].serial and not isinstance(each, Constant) for each, _ in map(viewed, needs)):
            raise _NoMatch

    def first_column(self, view: Node) -> int:
        gap = _offset(view)[1] - ravel(own_index(self.shape), dense_strides(self.matmuls[0].flat_shape))
        if gap.terms or not 0 <= gap.constant <= self.matmuls[0].b.shape[1] - self.shape[2]:
            raise _NoMatch
        return gap.constant

    def pattern(self) -> list[_Term]:
        """The new value of each state. States are what a step reads of the one before, so go back until they settle."""
        results = [self.matmuls[-1].a]
        for time in range(len(self.matmuls) - 2, 0, -1):
            states, done = [self.matmuls[time].a], dict[object, _Term]()
            body = [self.traced(each, time, states, done) for each in results]
            if len(states) == len(results):
                return body
            results = states
        raise _NoMatch

    def traced(self, view: Node, time: int, states: list[Node], done: dict[object, _Term]) -> _Term:
        source, _ = key = _offset(view)
        if key not in done:
            if len(done) > MAX_TERMS:
                raise _NoMatch
            if source is self.matmuls[time]:
                done[key] = _Term("product", source, number=self.first_column(view))
            elif self.times.get(source, time) < time:
                states += [view] * (key not in map(_offset, states))
                done[key] = _Term("state", source, number=[*map(_offset, states)].index(key))
            elif isinstance(source, Map) and source.serial > self.matmuls[0].serial:
                done[key] = _Term("map", source, tuple(self.traced(each, time, states, done) for each in _parts(view)))
            else:
                done[key] = _Term("given", source)
        return done[key]

    def fits(self, term: _Term, view: Node, step: _Step, seen: set[object]) -> bool:
        source, _ = key = _offset(view)
        if (term, key) in seen:
            return True
        seen.add((term, key))
        if term.op == "product":
            return source is step.matmul and self.first_column(view) == term.number
        if term.op == "map":
            step.inside.add(source)
            alike = isinstance(source, Map) and (source.op, source.dtype) == (
                getattr(term.node, "op", ""),
                term.node.dtype,
            )
            return alike and all(self.fits(*pair, step, seen) for pair in zip(term.parts, _parts(view), strict=True))
        known = step.states.setdefault(term.number, view) if term.op == "state" else step.given.setdefault(term, view)
        return source.dtype == term.node.dtype and (_offset(known) == key or _same_constant(known, view))

    def step_at(self, time: int) -> _Step | None:
        matmul = self.matmuls[time]
        before = [build.reshape(each, self.shape) for each in self.steps[-1].results] if time else [matmul.a]
        step = _Step(matmul, dict(enumerate(before)))
        for term in self.body:
            for node in self.made[time]:
                trial = _Step(matmul, dict(step.states), dict(step.given), [*step.results, node], set(step.inside))
                if self.fits(term, build.reshape(node, self.shape), trial, set()):
                    step = trial
                    break
            else:
                return None
        return step if _offset(before[0]) == _offset(matmul.a) else None

    def move(self, term: _Term) -> int:
        """How far a given operand moves in its tensor at each step."""
        views = [step.given[term] for step in self.steps]
        if all(_same_constant(views[0], each) for each in views):
            return 0
        (source, first), (_, second) = map(_offset, views[:2])
        by = (second - first).constant
        if any(_offset(each) != (source, first + time * by) for time, each in enumerate(views)):
            raise _NoMatch
        return by


def _same_constant(first: Node, second: Node) -> bool:
    return isinstance(first, Constant) and isinstance(second, Constant) and first.number == second.number


def fits_in_one_block(columns: int, width: int, dtype: torch.dtype, target: Target) -> bool:
    side = max(1 << (width - 1).bit_length(), 16)  # each gate's matrix is padded, and all lie beside the state
    fits = side * (side * -(-columns // width) * dtype.itemsize + 128) <= target.shared_bytes
    return fits and width <= MAX_WIDTH and columns * width * dtype.itemsize <= MAX_MATRIX_BYTES


def stays_on_chip(matrix: Node, rows: int, target: Target) -> bool:
    """Whether a step's matrix fits in a GPU's shared memory or registers, or in a core's cache."""
    (columns, width), dtype = matrix.shape[-2:], matrix.dtype
    if dtype not in target.tiled_dtypes or width < 2:
        return False
    if target.is_cpu:
        return columns <= MAX_GATES * width and columns * width * dtype.itemsize <= MAX_CACHED_BYTES
    if fits_in_one_block(columns, width, dtype, target):
        return True
    return rows <= MAX_SPREAD_ROWS and bool(spreads(-(-columns // width), width, target))


def _loops(nodes: Sequence[Node], target: Target) -> Iterator[_Loop]:
    alike: dict[object, list[Matmul]] = defaultdict(list)
    for node in nodes:
        if isinstance(node, Matmul) and not node.hidden and stays_on_chip(node.b, math.prod(node.a.shape[:2]), target):
            alike[_offset(node.b), node.a.shape, node.b.shape[1], node.bias and _offset(node.bias)].append(node)
    for matmuls in (each for each in alike.values() if len(each) >= LEAST_STEPS):
        try:
            yield _Loop(matmuls, nodes)
        except _NoMatch:
            continue


@graph_pass("loops", fixed_sizes=True, needs=lambda target: target.mma)
def roll_loops(graph: Graph, context: Context) -> Graph:
    loops = list(_loops(graph.nodes(), context.target))
    return _Roller(graph, loops).run() if loops else graph


@graph_pass("loops on a CPU", fixed_sizes=True, measured=True, needs=lambda target: target.is_cpu)
def roll_loops_on_cpu(graph: Graph, context: Context) -> Graph:
    """Threads share out only the rows, so with few of those a matmul for each step can win."""
    loops = [x for x in _loops(graph.nodes(), context.target) if all(y.node.dtype == torch.float32 for y in x.body)]
    return _Roller(graph, loops).run() if loops else graph


class _Roller(Rebuilder):
    def __init__(self, old: Graph, loops: list[_Loop]) -> None:
        super().__init__(old)
        self.note(NOTE)
        self.readers = old.readers()
        self.starts = {loop.matmuls[0]: loop for loop in loops}
        self.places: dict[Node, tuple[Node, int, int]] = {}
        """For a state that something outside its loop reads: all such, the step, and its place among them."""
        self.rolled: set[Node] = set()

    def replace(self, old: Node, copy: Node) -> Node:
        if old in self.starts and isinstance(copy, Matmul):
            self.roll(self.starts[old], copy)
        if old in self.places:
            states, time, place = self.places[old]
            state = build.narrow(build.narrow(states, 0, place, 1), 1, time, 1)
            return build.copy(build.reshape(state, old.shape), old.dtype)
        return (self.joined(copy) if isinstance(copy, Assemble) else None) or copy

    def is_read(self, node: Node, inside: set[Node]) -> bool:
        readers = (each for each in self.readers[node] if each not in inside)
        return any(
            not each or not (isinstance(each, Reindex) or _widens(each)) or self.is_read(each, inside)
            for each in readers
        )

    def renewed(self, view: Node) -> Node:
        source, index = viewed(view)
        return build.reindex(self.new.get(source, source), view.shape, index)

    def roll(self, loop: _Loop, matmul: Matmul) -> None:
        steps, (batch, rows, width) = loop.steps, loop.shape
        inside = {node for step in steps for node in (step.matmul, *step.inside)}
        kept = [slot for slot in range(len(loop.body)) if any(self.is_read(x.results[slot], inside) for x in steps)]
        space, columns = (len(steps), *loop.shape), list[int]()
        time, *within = own_index(space)
        done: dict[_Term, Node] = {}

        def held(number: int, term: _Term) -> Node:
            return build.reindex(Scores((MAX_TERMS, *loop.shape), term.node.dtype), space, [expr(number), *within])

        def made(term: _Term) -> Node:
            if term not in done:
                if isinstance(term.node, Map) and term.op == "map":
                    done[term] = Map(space, term.node.dtype, term.node.op, tuple(map(made, term.parts)))
                elif term.op == "given":
                    source, first = _offset(self.renewed(steps[0].given[term]))
                    flat = first.substitute(dict(zip(dim_axes(loop.shape), within, strict=True)))
                    done[term] = build.reindex(source, space, unravel(flat + time * loop.moves[term], source.shape))
                elif term.op == "state":
                    done[term] = held(term.number, term)
                else:
                    columns.append(term.number)
                    done[term] = total = held(len(loop.body) + len(columns) - 1, term)
                    if matmul.bias:
                        done[term] = build.add(total, build.reindex(matmul.bias, space, [within[2] + term.number]))
            return done[term]

        nest = Nest(batch, rows, len(steps), width, max(len(kept), 1), width)
        at = (nest.batch, nest.row, nest.column)
        inlined = [Read("next", made(term), (nest.plane, *at)) for term in loop.body]
        inlined += [Read("first", self.renewed(steps[0].states[slot]), at) for slot in range(len(loop.body))]
        stored = [read_through_view("b", matmul.b, (nest.batch, nest.column + each, nest.k)) for each in columns]
        if kept and columns:
            states = nest.result(
                (len(kept), *space), (nest.phase, nest.plane, *at), Recurrence(tuple(kept)), stored, inlined
            )
            self.rolled.add(states)
            for time_step, step in enumerate(steps):
                self.places |= {step.results[slot]: (states, time_step, place) for place, slot in enumerate(kept)}

    def joined(self, whole: Assemble) -> Node | None:
        """States that are stacked again, as one view."""
        first, second = (*whole.pieces, whole.pieces[0])[:2]
        dims = [dim for dim, (a, b) in enumerate(zip(first.start, second.start, strict=True)) if a != b]
        places = [_offset(past_copies(each.node, casts=True)) for each in whole.pieces]
        if whole.background or len(dims) != 1 or places[0][0] not in self.rolled:
            return None
        (dim,), (source, flat), size = dims, places[0], first.node.shape[dims[0]]
        by = (places[1][1] - flat).constant
        for at, (piece, place) in enumerate(zip(whole.pieces, places, strict=True)):
            if (piece.node.shape, piece.start[dim], place) != (first.node.shape, at * size, (source, flat + at * by)):
                return None
        index = own_index(whole.shape)
        index[dim], step = index[dim] % size, index[dim] // size
        flat = flat.substitute(dict(zip(dim_axes(first.node.shape), index, strict=True))) + step * by
        return build.copy(build.reindex(source, whole.shape, unravel(flat, source.shape)), whole.dtype)
