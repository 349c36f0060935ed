"""Tracers order ops with effects, such as the error checks of linalg, by tokens. Our calls keep their order anyway."""

import contextlib
import operator
from collections.abc import Container, Iterator

import torch
from torch import fx
from torch._higher_order_ops import effects

ERROR_CHECK = "aten::_linalg_check_errors"


@contextlib.contextmanager
def error_checks_kept() -> Iterator[None]:
    """torch 2.11 drops them as dead code."""
    with contextlib.ExitStack() as stack:
        if effects._get_effect(ERROR_CHECK) is None:
            stack.callback(effects._register_effectful_op(ERROR_CHECK, effects._EffectType.ORDERED).destroy)
        yield


def without_tokens(graph: fx.Graph, among: Container[fx.Node] | None = None) -> None:
    """Calls each such op directly. The tokens' placeholders stay, marked, and stand for all later tokens."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects):
        if among is not None and node not in among:
            continue
        token, op, *args = node.args
        token.meta["is_token"] = True
        values = node.meta["val"][1:]
        is_single = len(op._schema.returns) <= 1
        with graph.inserting_before(node):
            call = graph.call_function(op, tuple(args), dict(node.kwargs))
        call.meta = node.meta | {"val": values[0] if is_single else tuple(values), "has_effect": True}
        for user in list(node.users):
            assert user.target is operator.getitem
            if (at := user.args[1]) and not is_single:
                user.args = (call, at - 1)
            else:
                user.replace_all_uses_with(call if at else token)
                graph.erase_node(user)
        graph.erase_node(node)
