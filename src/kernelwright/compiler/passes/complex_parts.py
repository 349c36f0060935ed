"""Complex arithmetic as arithmetic on real and imaginary parts, which kernels can hold.

Each complex node keeps a form that PyTorch can take, and only what something reads of either form is computed.
"""

from collections.abc import Callable
from typing import Any

import torch

from kernelwright.compiler.frontend.aten.registry import LOWERINGS, Result, Unsupported
from kernelwright.compiler.frontend.aten.views import past_assembly
from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.build import add, apply, div, mul, sub, where
from kernelwright.compiler.ir.graph import Call, Graph, Input, Node, Piece, Reindex, Scalar, nodes_in
from kernelwright.compiler.ir.rebuild import Rebuilder
from kernelwright.compiler.ir.sizes import Undecided
from kernelwright.compiler.passes.base import Context, graph_pass

NOTE = "complex arithmetic is done on real and imaginary parts"
AS_REAL, AS_COMPLEX = "aten.view_as_real.default", "aten.view_as_complex.default"
Parts = tuple[Node, Node]

_OF_FIRST = """view _unsafe_view squeeze unsqueeze alias detach expand permute t transpose slice select diagonal unfold
flip roll repeat cat stack clone _to_copy neg sum mean cumsum tril triu index index_select gather scalar_tensor"""
LINEAR: dict[str, tuple[int, ...]] = dict.fromkeys(_OF_FIRST.split(), (0,))
LINEAR |= dict.fromkeys(["zeros", "zeros_like", "new_zeros"], ())
LINEAR |= dict.fromkeys(["add", "sub", "rsub", "copy", "slice_scatter", "select_scatter"], (0, 1))
LINEAR |= {"where": (1, 2), "masked_fill": (0, 2), "constant_pad_nd": (0, 2)}
"""Ops that treat each part alone, with the places of the arguments that are values."""


@graph_pass("complex", algebraic=True, measured=True)
def split_complex(graph: Graph, context: Context) -> Graph:
    applies = any(isinstance(node, Call) and node.is_complex for node in graph.nodes())
    return _Splitter(graph).run() if applies else graph


def product(z: Parts, w: Parts) -> Parts:
    return sub(mul(z[0], w[0]), mul(z[1], w[1])), add(mul(z[0], w[1]), mul(z[1], w[0]))


def quotient(z: Parts, w: Parts) -> Parts:
    """Smith's method, which squares nothing and so keeps the whole range."""
    is_steep = build.less(apply("abs", w[0]), apply("abs", w[1]))
    large, small = where(is_steep, w[1], w[0]), where(is_steep, w[0], w[1])
    first, second = where(is_steep, z[1], z[0]), where(is_steep, mul(z[0], -1), z[1])
    ratio = where(apply("eq", small, 0), 0, div(where(is_steep, mul(small, -1), small), large))
    size = add(large, mul(small, where(is_steep, mul(ratio, -1), ratio)))
    return div(add(first, mul(second, ratio)), size), div(sub(second, mul(first, ratio)), size)


def polar(size: Node, angle: Node) -> Parts:
    return mul(size, apply("cos", angle)), mul(size, apply("sin", angle))


def direction(z: Parts) -> Parts:
    size = apply("hypot", *z)
    real, imaginary = (where(apply("eq", size, 0), 0, div(part, size)) for part in z)
    return real, imaginary


FORMULAS: dict[str, Callable[..., Parts | Node]] = {
    "mul": product,
    "div": quotient,
    "reciprocal": lambda z: quotient((build.full((), 1, z[0].dtype), build.full((), 0, z[0].dtype)), z),
    "abs": lambda z: apply("hypot", *z),
    "angle": lambda z: apply("atan2", z[1], z[0]),
    "sgn": direction,
    "exp": lambda z: polar(apply("exp", z[0]), z[1]),
    "log": lambda z: (apply("log", apply("hypot", *z)), apply("atan2", z[1], z[0])),
    "polar": lambda size, angle: polar(size[0], angle[0]),
    "complex": lambda real, imaginary: (real[0], imaginary[0]),
    **dict.fromkeys(["_conj", "_conj_physical"], lambda z: (z[0], mul(z[1], -1))),
}
"""Every argument arrives as parts."""


def _part(packed: Node, at: int) -> Node:
    return build.reshape(build.narrow(packed, len(packed.shape) - 1, at, 1), packed.shape[:-1])


def _in_pairs(strides: tuple[int, ...] | None) -> tuple[int, ...]:
    return (*(2 * step for step in strides or ()), 1)


def _seen_by_the_caller(graph: Graph) -> set[Node]:
    """The results, and all that they are views of."""
    seen = set(nodes_in([graph.outputs, graph.updates]))
    for node in reversed(graph.nodes()):
        if node in seen and (isinstance(node, Reindex) or (isinstance(node, Call) and node.aliases)):
            seen.update(node.operands)
    return seen


class _Splitter(Rebuilder):
    def __init__(self, old: Graph) -> None:
        super().__init__(old)
        self.parts: dict[Node, Parts] = {}
        self.packed: dict[Node, Node] = {}
        """For a complex tensor that we compute, the real one whose memory it shares."""
        self.stacks: set[Node] = set()
        self.seen = _seen_by_the_caller(old)

    def replace(self, old: Node, copy: Node) -> Node:
        if isinstance(copy, Reindex) and copy.source in self.stacks and old not in self.seen:
            return past_assembly(copy)
        if not isinstance(copy, Call) or not copy.is_complex or copy.strides is None:
            return copy
        if copy.function == AS_COMPLEX:
            self.parts[copy] = _part(copy.args[0], 0), _part(copy.args[0], 1)
            return copy
        if copy.function == AS_REAL:
            (z,) = copy.args
            may_copy = z in self.parts and old not in self.seen
            return self.packed.get(z) or (self.stacked(self.parts[z], copy.strides) if may_copy else copy)
        try:
            made = self.computed(copy)
        except (Unsupported, Undecided):
            return copy
        if not copy.aliases:
            self.note(NOTE)
        if isinstance(made, Node):
            return self.laid_out(build.expand(made, copy.shape), copy.strides)
        real, imaginary = (build.expand(build.cast(part, copy.dtype.to_real()), copy.shape) for part in made)
        if not copy.aliases:
            packed = self.stacked((real, imaginary), _in_pairs(copy.strides))
            copy = Call(copy.shape, copy.dtype, AS_COMPLEX, (packed,), {}, copy.strides, aliases=True)
            self.packed[copy] = packed
        self.parts[copy] = real, imaginary
        return copy

    def stacked(self, parts: Parts, strides: tuple[int, ...]) -> Node:
        shape = parts[0].shape
        pieces = [Piece(build.reshape(part, (*shape, 1)), (*[0] * len(shape), at)) for at, part in enumerate(parts)]
        self.stacks.add(stack := self.laid_out(build.assemble((*shape, 2), pieces), strides))
        return stack

    def computed(self, call: Call) -> Parts | Node:
        _, name, overload = call.function.split(".")
        dtype, args = call.dtype.to_real(), call.args
        if name == "pow" and overload == "Tensor_Scalar" and args[1] == 2:
            name, args = "mul", (args[0], args[0])
        if name in FORMULAS and not call.kwargs:
            given = [self.split(each, dtype) for each in args]
            if name == "div" and not (isinstance(args[1], complex) or getattr(args[1], "dtype", dtype).is_complex):
                return div(given[0][0], given[1][0]), div(given[0][1], given[1][0])
            return FORMULAS[name](*given)
        lowering = LOWERINGS.get(f"{name}.{overload}") or LOWERINGS.get(name)
        settings = [each for at, each in enumerate(args) if at not in LINEAR.get(name, ())] + [*call.kwargs.values()]
        is_plain = not any(isinstance(each, complex) or _is_number(each) for each in settings)
        if name not in LINEAR or not lowering or not call.dtype.is_complex or not is_plain:
            raise Unsupported

        def one(which: int) -> Node:
            def value(each: Any) -> Any:
                if isinstance(each, list):
                    return [value(item) for item in each]
                return self.split(each, dtype)[which] if isinstance(each, Node) else (each.real, each.imag)[which]

            given = (value(each) if at in LINEAR[name] else each for at, each in enumerate(args))
            return lowering(Result(call.shape, dtype), *given, **call.kwargs)

        return one(0), one(1)

    def split(self, value: Any, dtype: torch.dtype) -> Parts:
        if not isinstance(value, Node):
            if not isinstance(value, int | float | complex):
                raise Unsupported
            return build.full((), value.real, dtype), build.full((), value.imag, dtype)
        if not value.dtype.is_complex:
            real = Scalar((), value.dtype, value) if _is_number(value) else value  # type: ignore[arg-type]
            return build.cast(real, dtype), build.full(value.shape, 0, dtype)
        if value not in self.parts:
            assert isinstance(value, Input | Call)
            shape, strides = value.shape, value.strides
            plain = Call(shape, value.dtype, "torch.resolve_conj", (value,), {}, strides, aliases=True)
            pairs = Call((*shape, 2), value.dtype.to_real(), AS_REAL, (plain,), {}, _in_pairs(strides), aliases=True)
            self.graph.origins |= {plain: "resolved", pairs: "parts"}
            self.parts[value] = _part(pairs, 0), _part(pairs, 1)
        return build.cast(self.parts[value][0], dtype), build.cast(self.parts[value][1], dtype)


def _is_number(value: Any) -> bool:
    """One that is known only at run time."""
    return isinstance(value, Input | Call) and value.strides is None
