"""nn.LSTM, nn.GRU and nn.RNN. Each layer and direction is one matmul for all inputs, and one kernel for all steps."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from kernelwright.compiler.frontend.aten.cells import CELLS, Cell
from kernelwright.compiler.frontend.aten.registry import Result, Unsupported
from kernelwright.compiler.frontend.aten.views import concatenate
from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Matmul, Read, Scores
from kernelwright.compiler.ir.graph import Graph, Node, own_index
from kernelwright.compiler.ir.index import expr
from kernelwright.compiler.passes.base import Context, graph_pass
from kernelwright.compiler.passes.formulas import Formulas, Site
from kernelwright.compiler.templates.gemm.tiler import Nest, read_through_view
from kernelwright.compiler.templates.recurrent.rolling import MAX_TERMS, Recurrence, stays_on_chip

FORMULAS = Formulas()


@graph_pass("recurrent layers", measured=True, fixed_sizes=True, needs=lambda target: target.tiled_dtypes)
def write_out_recurrent_layers(graph: Graph, context: Context) -> Graph:
    return FORMULAS.written_out(graph, context.target, "takes all its steps in one kernel for each layer")


def _steps(cell: Cell, x: Node, first: Sequence[Node], weights: Sequence[Node], is_reversed: bool) -> Node:
    """(state, step, 1, row, column), with the steps in the order that they are taken."""
    w_ih, w_hh, *biases = weights
    (steps, rows, depth), (columns, width) = x.shape, w_hh.shape
    sides = build.reshape(x, (1, steps * rows, depth)), build.reshape(w_ih, (1, columns, depth))
    shares = Matmul((steps, rows, columns), x.dtype, *sides, biases[0] if biases else None)
    space, starts = (steps, 1, rows, width), range(0, columns, width)
    time, *within = own_index(space)

    def held(number: int) -> Node:
        return build.reindex(Scores((MAX_TERMS, *space[1:]), torch.float32), space, [expr(number), *within])

    when = steps - 1 - time if is_reversed else time
    given = [build.reindex(shares, space, [when, within[1], within[2] + start]) for start in starts]
    own = [held(len(first) + at) for at in range(len(starts))]
    for bias in biases[1:]:
        own = [build.add(x, build.reindex(bias, space, [within[2] + at])) for x, at in zip(own, starts, strict=True)]
    nest = Nest(1, rows, steps, width, len(first), width)
    at = (nest.batch, nest.row, nest.column)
    inlined = [Read("next", each, (nest.plane, *at)) for each in cell(given, own, list(map(held, range(len(first)))))]
    inlined += [Read("first", each, at) for each in first]
    stored = [read_through_view("b", w_hh, (nest.column + start, nest.k)) for start in starts]
    payload = Recurrence(tuple(range(len(first))))
    return nest.result((len(first), *space), (nest.phase, nest.plane, *at), payload, stored, inlined)


def _joined(parts: Sequence[Node], dim: int, dtype: torch.dtype) -> Node:
    shape = tuple(size * len(parts) if at == dim else size for at, size in enumerate(parts[0].shape))
    return concatenate(Result(shape, dtype), parts, dim)


def _layers(cell: Cell, site: Site, x: Node, hidden: Any, weights: Sequence[Node], *settings: Any) -> list[Node]:
    has_biases, layers, dropout, trains, is_bidirectional, is_batch_first = settings
    states, each, directions = (
        hidden if isinstance(hidden, list) else [hidden],
        2 + 2 * has_biases,
        1 + is_bidirectional,
    )
    if len(weights) != each * layers * directions or (dropout and trains):
        raise Unsupported("it has projections or dropout")
    if not stays_on_chip(weights[1], states[0].shape[1], site.target) or any(
        y.dtype != x.dtype for y in (*weights, *states)
    ):
        raise Unsupported("its matrix does not stay on the chip")
    x = build.permute(x, [1, 0, 2]) if is_batch_first else x
    shape, last = (*x.shape[:2], weights[1].shape[1]), [list[Node]() for _ in states]
    time, row, column = own_index(shape)
    for layer in range(layers):
        outputs = []
        for at in range(layer * directions, (layer + 1) * directions):
            is_reversed, first = bool(at % directions), [build.narrow(state, 0, at, 1) for state in states]
            taken = _steps(cell, x, first, weights[at * each : (at + 1) * each], is_reversed)
            when = shape[0] - 1 - time if is_reversed else time
            outputs.append(build.reindex(taken, shape, [expr(0), when, expr(0), row, column]))
            for slot, found in enumerate(last):
                found.append(
                    build.reindex(taken, (1, *shape[1:]), [expr(slot), expr(shape[0] - 1), expr(0), row, column])
                )
        x = _joined(outputs, 2, x.dtype)
    return [build.permute(x, [1, 0, 2]) if is_batch_first else x, *(_joined(found, 0, x.dtype) for found in last)]


FORMULAS.update({name: functools.partial(_layers, cell) for name, cell in CELLS.items()})
