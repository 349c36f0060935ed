"""PyTorch's symbolic sizes as ours, with where a call shows each and what tracing assumed of them."""

from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod, PythonMod
from torch.utils._sympy.printers import PythonPrinter

from kernelwright.compiler.frontend.arguments import Leaf
from kernelwright.compiler.frontend.guards import NotCapturable
from kernelwright.compiler.ir.names import Names
from kernelwright.compiler.ir.sizes import LIMIT, Symbol, Undecided, at_most, size_of


def hint(size: Any) -> Any:
    """A traced size in the example; None if it depends on data."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def _matters(guard: Any) -> bool:
    """`matmul` asks whether a batch is 1 only to choose between algorithms."""
    return not (isinstance(guard.expr, sympy.Ne) and guard.expr.rhs == 1 and " in matmul)" in str(guard.sloc))


class Sizes:
    def __init__(self, leaves: Mapping[str, tuple[Any, Any]], one: str = "") -> None:
        """`leaves` has each argument's description and its traced value, by path. The size named `one` becomes 1."""
        self.fixed: dict[sympy.Symbol, int] = {}
        self.symbols: dict[sympy.Symbol, Symbol] = {}
        self.sources: dict[Symbol, str] = {}
        self.environment: Any = None
        names = Names()
        tensors = {path: pair for path, pair in leaves.items() if isinstance(pair[0], Leaf) and pair[0].varying}
        places = [
            (f"{path}.shape[{dim}]", size, leaf.spec.shape[dim], leaf.varying.get(dim, "size"))
            for path, (leaf, value) in tensors.items()
            for dim, size in enumerate(value.shape)
        ]
        places += [
            (f"{path}.stride({dim})", step, leaf.spec.strides[dim], "stride")
            for path, (leaf, value) in tensors.items()
            for dim, step in enumerate(value.stride())
        ]
        for text, size, example, name in places:
            if not isinstance(size, torch.SymInt):
                continue
            self.environment = size.node.shape_env
            offset, term = size.node.expr.as_coeff_Add()
            if term.is_Symbol and name == one:
                self.fixed[term] = 1 - int(offset)
                if self.environment.var_to_range[term].lower > self.fixed[term]:
                    raise NotCapturable("the code treats a size of 1 apart")
            elif term.is_Symbol and term not in self.symbols:
                bounds = self.environment.var_to_range[term]
                low, high = int(max(bounds.lower, min(example - int(offset), 2), 1)), int(min(bounds.upper, LIMIT))
                self.symbols[term] = symbol = Symbol(names.fresh(f"n_{name}"), example - int(offset), low, high)
                self.sources[symbol] = f"{text} - {offset}" if offset else text
        if any(self.of(size) is None for _, size, _, _ in places):
            raise NotCapturable("a dynamic size cannot be read off its arguments")

    def of(self, size: Any) -> Any:
        """None if it comes from data, or is no polynomial."""
        try:
            return self._converted(size.node.expr) if isinstance(size, torch.SymInt) else size
        except (KeyError, Undecided):
            return None

    def all_of(self, sizes: Any) -> tuple[Any, ...] | None:
        converted = tuple(map(self.of, sizes))
        return None if None in converted else converted

    def _converted(self, term: Any) -> Any:
        if term.is_Integer:
            return int(term)
        if term.is_Symbol:
            return self.fixed[term] if term in self.fixed else size_of(self.symbols[term])
        first, *rest = [self._converted(each) for each in term.args] or [None]
        if term.is_Add:
            return sum(rest, first)
        if term.is_Mul or (term.is_Pow and term.exp.is_Integer and term.exp > 0):
            result = first
            for factor in rest if term.is_Mul else [first] * (rest[0] - 1):
                result *= factor
            return result
        if isinstance(term, Max | Min | sympy.Max | sympy.Min):
            sign, sizes = 1 if isinstance(term, Max | sympy.Max) else -1, [first, *rest]
            for size in sizes:
                if all(at_most(sign * other, sign * size) for other in sizes):
                    return size
        if isinstance(term, FloorDiv | Mod | PythonMod):
            return first // rest[0] if isinstance(term, FloorDiv) else first % rest[0]
        raise Undecided(str(term))

    def is_assumed(self, condition: Any) -> bool:
        """Whether a traced condition is about these sizes alone, and so is among the facts."""
        return isinstance(condition, torch.SymBool) and condition.node.expr.free_symbols <= {*self.symbols, *self.fixed}

    def facts(self, asserted: list[Any]) -> list[str]:
        """Conditions on the symbols' variables. `asserted` has those that the graph checks as it runs."""
        if not self.symbols and not self.fixed:
            return []
        renamed = {theirs: sympy.Symbol(ours.name, integer=True) for theirs, ours in self.symbols.items()}
        deferred = (each for group in self.environment.deferred_runtime_asserts.values() for each in group)
        conditions = [each.expr for each in (*filter(_matters, self.environment.guards), *deferred)]
        conditions = [self.environment.replace(each) for each in conditions] + [each.node.expr for each in asserted]
        facts = [f"{each.low} <= {each.name}" + f" <= {each.high}" * (each.high < LIMIT) for each in self.sources]
        for condition in (each.subs(self.fixed) if self.fixed else each for each in conditions):
            if condition is sympy.false:
                raise NotCapturable("the code treats a size of 1 apart")
            if condition.free_symbols and condition.free_symbols <= renamed.keys():
                facts.append(f"({PythonPrinter().doprint(condition.xreplace(renamed))})")
        return list(dict.fromkeys(facts))
