"""One step of an LSTM, a GRU or a plain RNN."""

from collections.abc import Callable, Sequence
from typing import Any

from kernelwright.compiler.frontend.aten.activations import sigmoid
from kernelwright.compiler.frontend.aten.contractions import linear
from kernelwright.compiler.frontend.aten.registry import Result, lowers, optional
from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.build import add, apply, mul, sub
from kernelwright.compiler.ir.graph import Node

Nodes = Sequence[Node]
Cell = Callable[[Nodes, Nodes, Nodes], list[Node]]
"""From the input's share of each gate, the hidden state's share, and the states, to the new states."""


def _lstm(given: Nodes, own: Nodes, states: Nodes) -> list[Node]:
    write, keep, new, show = map(add, given, own)
    memory = add(mul(sigmoid(keep), states[1]), mul(sigmoid(write), apply("tanh", new)))
    return [mul(sigmoid(show), apply("tanh", memory)), memory]


def _gru(given: Nodes, own: Nodes, states: Nodes) -> list[Node]:
    reset, keep = map(sigmoid, map(add, given[:2], own))
    new = apply("tanh", add(given[2], mul(reset, own[2])))
    return [add(new, mul(keep, sub(states[0], new)))]


CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda given, own, states: [apply("tanh", add(given[0], own[0]))],
    "rnn_relu": lambda given, own, states: [build.clamp(add(given[0], own[0]), 0, None)],
}


def _step(cell: Cell) -> Callable[..., Any]:
    def lower(out: Result, x: Node, hidden: Any, w_ih: Node, w_hh: Node, b_ih: Any = None, b_hh: Any = None) -> Any:
        states, (rows, width) = hidden if isinstance(hidden, list) else [hidden], out.shape

        def gates(x: Node, weight: Node, bias: Node | None) -> list[Node]:
            whole = linear(Result((rows, weight.shape[0]), out.dtype), x, weight, bias)
            return [build.narrow(whole, 1, at * width, width) for at in range(weight.shape[0] // width)]

        new = cell(gates(x, w_ih, b_ih), gates(states[0], w_hh, b_hh), states)
        return new if isinstance(hidden, list) else new[0]

    return lower


for _name, _cell in CELLS.items():
    lowers(f"{_name}_cell")(_step(_cell))
    lowers(f"{_name}.input")(optional)
