"""Rewrites a function's source, so that its branches, loops and calls ask `Hooks` what to do.

With no value from a tensor in play, the new code does just what the old did.
"""

import ast
import functools
import itertools
import linecache
import types
from collections.abc import Iterable, Sequence
from typing import Any

from kernelwright.compiler.frontend.capture.bytecode import nested
from kernelwright.compiler.frontend.capture.ragged.exits import (
    RESULT,
    SCOPES,
    assign,
    ends_with,
    escapes,
    stop_of,
    with_flags,
    within,
    without_exits,
)

_MARK = "\0hooks"
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SEEN_BY_NAME = ("super", "getattr", "hasattr", "setattr", "id", "locals", "globals", "vars")
"""These look at their caller, or the observer looks for them."""


def _assigned(nodes: Iterable[ast.AST]) -> list[str]:
    found = list(within(nodes, SCOPES + _COMPREHENSIONS))
    names = {x.id for x in found if isinstance(x, ast.Name) and not isinstance(x.ctx, ast.Load)}
    return sorted(names | {x.name for x in found if isinstance(x, ast.FunctionDef | ast.ClassDef)})


def _hook(name: str, *args: Any) -> ast.Call:
    values = [each if isinstance(each, ast.expr) else ast.Constant(each) for each in args]
    return ast.Call(ast.Attribute(ast.Constant(_MARK), name, ast.Load()), values, [])


def _method(variable: str, name: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name(variable, ast.Load()), name, ast.Load()), list(args), [])


def _rebinding(variable: str, step: str, names: Sequence[str]) -> ast.stmt:
    """If the step says so, each name gets the value that it has for it, or is unbound."""
    body: list[ast.stmt] = [ast.Pass()]
    for name in names:
        body.append(assign(name, _method(variable, "value", ast.Constant(name))))
        body.append(
            ast.If(_method(variable, "lacks", ast.Constant(name)), [ast.Delete([ast.Name(name, ast.Del())])], [])
        )
    return ast.If(_method(variable, step), body, [])


def _delayed(value: ast.expr) -> ast.expr:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), value)


def _can_be_delayed(node: ast.AST) -> bool:
    bound = (ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await)
    return not any(isinstance(x, bound) or getattr(x, "id", "") in _SEEN_BY_NAME[:1] for x in ast.walk(node))


def _uses(nodes: Iterable[ast.AST], name: str) -> int:
    return sum(isinstance(x, ast.Name) and x.id == name for node in nodes for x in ast.walk(node))


def _increment(node: ast.AST) -> tuple[str, int] | None:
    """For `x += ...` and `x = x + ... + ...`: the name, and how often that spelling has it."""
    match node:
        case ast.AugAssign(ast.Name(name), ast.Add() | ast.Sub()):
            return name, 1
        case ast.Assign([ast.Name(name)], ast.BinOp(ast.Name(same), ast.Add() | ast.Sub())) if name == same:
            return name, 2
        case ast.Assign(targets, ast.BinOp(ast.BinOp() as earlier, ast.Add() | ast.Sub())):
            return _increment(ast.Assign(targets, earlier))
    return None


def _appended_to(node: ast.AST) -> str | None:
    match node:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append" | "extend"))):
            return name
    return None


class _Function(ast.NodeTransformer):
    """For the body of one function."""

    def __init__(self, function: Any) -> None:
        self.statements = list(within(function.body)) if isinstance(function.body, list) else []
        self.has_outer_names = any(isinstance(x, ast.Global | ast.Nonlocal) for x in self.statements)
        self.name, self.serials = getattr(function, "name", "lambda"), itertools.count()
        self.parameters = {x.arg for x in ast.walk(function.args) if isinstance(x, ast.arg)}
        self.facts = {x: self.loop_facts(x) for x in self.statements if isinstance(x, ast.For)}

    def site(self, node: Any) -> str:
        return f"{self.name}:{node.lineno}:{node.col_offset}"

    def loop_facts(self, loop: ast.For) -> tuple[tuple[str, ...], ...]:
        """The names that it adds to; those that it does nothing else with; and the lists that it only appends to."""
        inside = list(within(loop.body))
        steps = list(filter(None, map(_increment, inside)))
        added = sorted({name for name, _ in steps})
        sums = [x for x in added if _uses(loop.body, x) == sum(count for name, count in steps if name == x)]
        earlier = [x for x in self.statements if getattr(x, "lineno", 0) <= (loop.end_lineno or 0)]

        def is_private(name: str) -> bool:
            spent = sum(_new_lists(x).count(name) + (_appended_to(x) == name) for x in earlier)
            return name not in self.parameters and spent == sum(getattr(x, "id", None) == name for x in earlier)

        lists = sorted(filter(is_private, filter(None, map(_appended_to, inside))))
        return tuple(added), tuple(sums), tuple(x for x in lists if x in _assigned(self.statements))

    def block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        visited = (self.visit(each) for each in body)
        return [x for each in visited for x in (each if isinstance(each, list) else [each])]

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, SCOPES):
            return _Module().visit(node)
        new = super().visit(node)
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Delete) and any(
            isinstance(x, ast.Attribute) and not isinstance(x.ctx, ast.Load) for x in within([node])
        ):
            new = [ast.Expr(_hook("changes", None)), *(new if isinstance(new, list) else [new])]
        for each in new if isinstance(new, list) else [new]:
            if hasattr(node, "lineno") and not hasattr(each, "lineno"):
                ast.copy_location(each, node)
        return new

    def condition(self, test: ast.expr) -> ast.expr:
        """An expression of which only the truth counts."""
        if isinstance(test, ast.BoolOp) and _can_be_delayed(test):
            first, *rest = map(self.condition, test.values)
            return _hook("either" if isinstance(test.op, ast.Or) else "both", first, *map(_delayed, rest))
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            return _hook("negated", self.condition(test.operand))
        if isinstance(test, ast.Compare) and len(test.ops) == 2 and isinstance(test.comparators[0], ast.Name):
            middle = ast.copy_location(ast.Name(test.comparators[0].id, ast.Load()), test)
            pairs = (test.left, test.comparators[0]), (middle, test.comparators[1])
            parts = [
                ast.copy_location(ast.Compare(a, [op], [b]), test) for op, (a, b) in zip(test.ops, pairs, strict=True)
            ]
            return self.condition(ast.copy_location(ast.BoolOp(ast.And(), list(parts)), test))
        return self.visit(test)

    def visit_If(self, node: ast.If) -> Any:
        variable, sides = f".branch{next(self.serials)}", (node.body, node.orelse)
        names = _assigned([*node.body, *node.orelse])
        raises, leaves = [ends_with(x, ast.Raise) for x in sides], [escapes(x) for x in sides]
        usual = vars(node).get("usual")
        if raises[0] != raises[1]:
            usual = raises[1]
        elif leaves[0] != leaves[1] and not any(isinstance(x, ast.Break) for x in within([node])):
            usual = leaves[1]
        joins = not (any(raises) or any(leaves) or self.has_outer_names)
        facts = tuple(names), joins, usual, "goes_on" in vars(node)
        begin = assign(variable, _hook("branch", self.condition(node.test), self.site(node), *facts))
        return [
            begin,
            ast.If(_method(variable, "takes_first"), self.block(node.body) or [ast.Pass()], []),
            _rebinding(variable, "switches", names),
            ast.If(_method(variable, "takes_second"), self.block(node.orelse) or [ast.Pass()], []),
            _rebinding(variable, "joins", names),
        ]

    def iterable(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Call) and getattr(node.func, "id", getattr(node.func, "attr", "")) in (
            "zip",
            "enumerate",
            "pairwise",
            "range",
            "reversed",
        ):
            args = [
                self.iterable(each) if not isinstance(each, ast.Starred) else self.visit(each) for each in node.args
            ]
            call = ast.Call(_hook("walking", self.visit(node.func)), args, [self.visit(x) for x in node.keywords])
            return ast.copy_location(call, node)
        return self.visit(node)

    def visit_For(self, node: ast.For) -> Any:
        variable, (added, sums, lists) = f".loop{next(self.serials)}", self.facts[node]
        node.body, stop = without_exits(node.body, ast.Continue), stop_of(node)
        each = getattr(node.target, "id", "") if stop else f"{variable}.item"
        targets, names = _assigned([node.target]), sorted({*_assigned([node.target, *node.body]), *lists} - {each})
        is_plain = not (node.orelse or escapes(node.body) or self.has_outer_names)
        facts = (tuple(names), tuple(targets), added, sums, lists) if is_plain else None
        begin = assign(variable, _hook("loop", self.iterable(node.iter), self.site(node), facts, stop))
        item = [] if stop else [ast.Assign([self.visit(node.target)], ast.Name(each, ast.Load()))]
        rebinding = [_rebinding(variable, "rebinds", names) for _ in range(2)]
        body = [rebinding[0], *item, *self.block(node.body)]
        loop = ast.For(ast.Name(each, ast.Store()), ast.Name(variable, ast.Load()), body, self.block(node.orelse))
        return [begin, loop, rebinding[1]]

    def visit_ListComp(self, node: ast.ListComp) -> Any:
        (first, *others) = node.generators
        if others or first.is_async or not _can_be_delayed(node):
            return _hook("fresh", self.generic_visit(node))
        first.iter = _hook("comprehension", self.iterable(first.iter), self.site(node))
        first.ifs = [_hook("keeps", self.condition(each)) for each in first.ifs]
        node.elt = _hook("element", self.visit(node.elt))
        return _hook("collected", node)

    def visit_List(self, node: ast.List) -> Any:
        self.generic_visit(node)
        return _hook("fresh", node) if isinstance(node.ctx, ast.Load) else node

    def visit_Dict(self, node: ast.Dict) -> Any:
        return _hook("fresh", self.generic_visit(node))

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        if not _can_be_delayed(node):
            return self.generic_visit(node)
        return _hook(
            "choice",
            self.condition(node.test),
            self.site(node),
            _delayed(self.visit(node.body)),
            _delayed(self.visit(node.orelse)),
        )

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        return self.condition(node) if isinstance(node.op, ast.Not) else self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> Any:
        self.generic_visit(node)
        with_none = any(isinstance(x, ast.Constant) and x.value is None for x in (node.left, *node.comparators))
        if any(isinstance(op, ast.Is | ast.IsNot) for op in node.ops) and not with_none:
            node.left, node.comparators = (
                _hook("identified", node.left),
                [_hook("identified", x) for x in node.comparators],
            )
        return node

    def visit_Match(self, node: ast.Match) -> Any:
        self.generic_visit(node)
        node.subject = _hook("identified", node.subject)
        return node

    def visit_Assert(self, node: ast.Assert) -> Any:
        node.test = _hook("asserted", self.condition(node.test))
        return node

    def visit_Call(self, node: ast.Call) -> Any:
        if getattr(node.func, "id", "") == "sum" and node.args and isinstance(terms := node.args[0], ast.GeneratorExp):
            node.args[0] = ast.copy_location(ast.ListComp(terms.elt, terms.generators), terms)
        self.generic_visit(node)
        if (name := getattr(node.func, "id", "")) == "setattr" or name not in _SEEN_BY_NAME:
            node.func = _hook("changing" if name == "setattr" else "callee", node.func)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        self.generic_visit(node)
        node.value = _hook("indexed" if isinstance(node.ctx, ast.Load) else "assigned", node.value)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        self.generic_visit(node)
        if node.attr == "__class__":
            node.value = _hook("owner", node.value)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        self.generic_visit(node)
        if isinstance(node.target, ast.Subscript) and isinstance(node.op, ast.Add):
            node.target.value = _hook("added_to", node.target.value)
        elif isinstance(node.target, ast.Name):
            return [ast.Expr(_hook("updated", ast.Name(node.target.id, ast.Load()))), node]
        return node

    def visit_Expr(self, node: ast.Expr) -> Any:
        match node.value:
            case ast.Call(ast.Attribute(ast.Subscript() as part, "zero_" | "fill_" | "copy_"), [] | [_], []):
                self.generic_visit(node)
                part.value = _hook("overwritten", part.value)
                return node
        return self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        node.target, node.value = self.visit(node.target), node.value and self.visit(node.value)
        return node

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> Any:
        node.body = [ast.Expr(_hook("caught")), *self.block(node.body)]
        return node

    def visit_match_case(self, node: ast.match_case) -> Any:
        node.body = self.block(node.body)
        return node


def _new_lists(statement: ast.AST) -> list[str]:
    """The names to which it assigns a list that it writes out."""
    match statement:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            pairs = [] if any(isinstance(x, ast.Starred) for x in values) else zip(targets, values, strict=True)
            return [x.id for x, value in pairs if isinstance(x, ast.Name) and isinstance(value, ast.List)]
        case ast.Assign([ast.Name(name)], ast.List()) | ast.AnnAssign(ast.Name(name), _, ast.List()):
            return [name]
    return []


class _Module(ast.NodeTransformer):
    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        node.body = with_flags(node.body)
        function = _Function(node)
        body = [assign(RESULT, ast.Constant(None)), *without_exits(node.body, ast.Return)]
        body[:0] = [ast.Expr(_hook("changes", None))] * function.has_outer_names
        for each in (each for each in body if not hasattr(each, "lineno")):
            ast.copy_location(each, node.body[0])
        node.body = [
            *body[:1],
            *function.block(body[1:]),
            ast.copy_location(ast.Return(ast.Name(RESULT, ast.Load())), body[-1]),
        ]
        return node

    def visit_Lambda(self, node: ast.Lambda) -> Any:
        node.body = _Function(node).visit(node.body)
        return node


def _place(code: types.CodeType) -> tuple[str, int]:
    return code.co_qualname, code.co_firstlineno


def _with_hooks(code: types.CodeType, hooks: object) -> types.CodeType:
    def constant(value: Any) -> Any:
        if isinstance(value, types.CodeType):
            return _with_hooks(value, hooks)
        return hooks if type(value) is str and value == _MARK else value

    return code.replace(co_consts=tuple(map(constant, code.co_consts)))


@functools.lru_cache(maxsize=64)
def _compiled(source: str, file: str, hooks: object) -> list[dict[tuple[str, int], list[types.CodeType]]]:
    """The code objects of a file by their places: as written, and rewritten."""
    tables = []
    for tree in (ast.parse(source), ast.fix_missing_locations(_Module().visit(ast.parse(source)))):
        table: dict[tuple[str, int], list[types.CodeType]] = {}
        for code in nested(_with_hooks(compile(tree, file, "exec", dont_inherit=True), hooks)):
            table.setdefault(_place(code), []).append(code)
        tables.append(table)
    return tables


def _instructions(code: types.CodeType) -> Any:
    constants = [_instructions(x) if isinstance(x, types.CodeType) else (type(x), x) for x in code.co_consts]
    return code.co_code, code.co_names, code.co_varnames, code.co_freevars, code.co_exceptiontable, constants


def rewritten(function: types.FunctionType, hooks: object) -> types.CodeType | None:
    """None unless the function's source is at hand, and compiles to the very code that it has."""
    code, space = function.__code__, function.__globals__
    lines = linecache.getlines(code.co_filename, space) or linecache.getlines(str(space.get("__file__")))
    try:
        written, new = (table.get(_place(code), []) for table in _compiled("".join(lines), code.co_filename, hooks))
    except (SyntaxError, ValueError, RecursionError):
        return None
    if len(written) != 1 or len(new) != 1 or _instructions(written[0]) != _instructions(code):
        return None
    return new[0] if (new[0].co_freevars, new[0].co_flags) == (code.co_freevars, written[0].co_flags) else None
