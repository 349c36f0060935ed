"""Rewrites `return`, `continue`, `break` and `while` as branches and flags, which can run under predicates."""

import ast
import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

RESULT = ".result"
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_EXITS = (ast.Break, ast.Continue, ast.Return)


def assign(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def within(nodes: Iterable[ast.AST], skipped: tuple[type, ...] = SCOPES) -> Iterator[ast.AST]:
    for node in nodes:
        yield node
        if not isinstance(node, skipped):
            yield from within(ast.iter_child_nodes(node), skipped)


def escapes(body: Sequence[ast.stmt]) -> bool:
    """Whether control may leave it other than at its end, or it binds names that `_assigned` does not see."""
    odd = (ast.Return, ast.Yield, ast.YieldFrom, ast.Await, ast.Try, ast.Match, ast.Import, ast.ImportFrom)
    leaves = (ast.Break, ast.Continue)
    return any(isinstance(x, odd) for x in within(body)) or any(
        isinstance(x, leaves) for x in within(body, (*SCOPES, ast.For, ast.While))
    )


def ends_with(body: Sequence[ast.stmt], kind: Any) -> bool:
    last = body[-1] if body else None
    return isinstance(last, kind) or (
        isinstance(last, ast.If) and all(ends_with(x, kind) for x in (last.body, last.orelse))
    )


def without_exits(body: list[ast.stmt], kind: type) -> list[ast.stmt]:
    """What follows an `if` that ends in `return` or `continue` becomes its other side."""
    for at, statement in enumerate(body):
        if isinstance(statement, kind):
            value = getattr(statement, "value", None) or ast.Constant(None)
            last = ast.Assign([ast.Name(RESULT, ast.Store())], value) if kind is ast.Return else ast.Pass()
            return [*body[:at], ast.copy_location(last, statement)]
        if isinstance(statement, ast.If):
            ends, rest = [ends_with(x, kind) for x in (statement.body, statement.orelse)], body[at + 1 :]
            if any(ends) or not rest:
                vars(statement)["usual"] = None if ends[0] == ends[1] else ends[1]
                statement.body = without_exits(statement.body + rest * (not ends[0]), kind)
                statement.orelse = without_exits(statement.orelse + rest * (not ends[1]), kind)
                return body[: at + 1]
    return body


def stop_of(loop: ast.For) -> str:
    """The flag that ends it, if it has one. Its body then starts with a test of that."""
    return str(vars(loop).get("stop", ""))


def with_flags(body: list[ast.stmt]) -> list[ast.stmt]:
    """Each `while`, and each `for` that can be left early, becomes a `for` that ends once its flag is set."""
    statements: list[ast.stmt] = []
    for statement in body:
        holders = [statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
        for holder, name in itertools.product(holders, ("body", "orelse", "finalbody")):
            if hasattr(holder, name) and not isinstance(statement, SCOPES):
                setattr(holder, name, with_flags(getattr(holder, name)))
        statements += _flagged(statement) if isinstance(statement, ast.For | ast.While) else [statement]
    return statements


def _exits(body: list[ast.stmt]) -> list[ast.stmt]:
    """Those that lie under nothing but `if`."""
    nested = (_exits([*x.body, *x.orelse]) if isinstance(x, ast.If) else [x] for x in body)
    return [x for each in nested for x in each if isinstance(x, _EXITS)]


def _has_other_exits(body: list[ast.stmt], own: list[ast.stmt]) -> bool:
    returns = [x for x in within(body) if isinstance(x, ast.Return)]
    reached = list(within(body, (*SCOPES, ast.For, ast.While)))
    reached += within(x for each in within(body) if isinstance(each, ast.For | ast.While) for x in each.orelse)
    return any(isinstance(x, _EXITS) and (x not in own or isinstance(x, ast.Continue)) for x in (*returns, *reached))


def _placed(new: Any, like: Any, serial: int = 0) -> Any:
    """A branch goes by its line and column, so each new one gets a column of its own."""
    ast.copy_location(new, like).col_offset += serial
    new.end_col_offset += serial
    return new


def _unless(flag: str, body: list[ast.stmt], like: ast.stmt, serial: int) -> ast.stmt:
    branch = ast.If(ast.UnaryOp(ast.Not(), ast.Name(flag, ast.Load())), body, [])
    vars(branch)["goes_on"] = True
    return _placed(branch, like, serial)


def _flagged(loop: ast.For | ast.While) -> list[ast.stmt]:
    loop.body = without_exits(loop.body, ast.Continue)
    exits, is_for = _exits(loop.body), isinstance(loop, ast.For)
    if _has_other_exits(loop.body, exits) or (not exits if is_for else loop.orelse):
        return [loop]
    stop, way, item = (f".{name}{loop.lineno}" for name in ("stop", "way", "item"))
    returns = [x for x in exits if isinstance(x, ast.Return)]

    def stopping(body: list[ast.stmt]) -> list[ast.stmt]:
        for at, statement in enumerate(body):
            if statement in exits:
                ways = [assign(way, ast.Constant(returns.index(statement) + 1))] if statement in returns else []
                return [*body[:at], *(_placed(x, statement) for x in (*ways, assign(stop, ast.Constant(True))))]
            if isinstance(statement, ast.If) and _exits([statement]):
                statement.body, statement.orelse = stopping(statement.body), stopping(statement.orelse)
                rest = stopping(body[at + 1 :])
                return [*body[: at + 1], *([_unless(stop, rest, statement, 1)] if rest else [])]
        return body

    def has_ended() -> ast.stmt:
        test = copy.deepcopy(loop.test) if isinstance(loop, ast.While) else ast.Constant(True)
        return _placed(assign(stop, ast.UnaryOp(ast.Not(), test)), loop)

    if isinstance(loop, ast.For):
        source, body = loop.iter, [_placed(ast.Assign([loop.target], ast.Name(item, ast.Load())), loop), *loop.body]
        body = stopping(body)
    else:
        source, body = ast.Constant(None), [*stopping(loop.body), _unless(stop, [has_ended()], loop, 1)]
    new = _placed(ast.For(ast.Name(item, ast.Store()), source, [_unless(stop, body, loop, 2)], []), loop)
    vars(new)["stop"] = stop
    after = [_unless(stop, loop.orelse, loop, 3)] if loop.orelse else []
    for number, statement in enumerate(returns, 1):
        is_taken = ast.Compare(ast.Name(way, ast.Load()), [ast.Eq()], [ast.Constant(number)])
        after.append(_placed(ast.If(is_taken, [statement], []), statement))
    return [*[_placed(assign(way, ast.Constant(0)), loop)] * bool(returns), has_ended(), new, *after]
