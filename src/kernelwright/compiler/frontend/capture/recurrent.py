"""Stand-ins for LSTM, GRU and RNN. To learn the shapes of the real ops, export would trace every time step."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._decomp import decompositions

aten = torch.ops.aten
REAL = {
    "lstm": aten.lstm.input,
    "gru": aten.gru.input,
    "rnn_tanh": aten.rnn_tanh.input,
    "rnn_relu": aten.rnn_relu.input,
}
_library = torch.library.Library("kernelwright_capture", "DEF")


def _shapes(x: torch.Tensor, hidden: Any, *settings: Any) -> tuple[torch.Tensor, ...]:
    *_, bidirectional, batch_first = settings
    states = hidden if isinstance(hidden, list | tuple) else [hidden]
    steps_and_batch = (x.shape[1], x.shape[0]) if batch_first else x.shape[:2]
    output = x.new_empty(*steps_and_batch, states[0].shape[2] * (1 + bidirectional))
    return output.transpose(0, 1) if batch_first else output, *(state.new_empty(state.shape) for state in states)


def _stand_in(name: str) -> Any:
    signature = str(REAL[name]._schema).partition("(")[2]
    _library.define(f"{name}({signature}", tags=[torch.Tag.nondeterministic_seeded])
    torch.library.register_fake(f"{_library.ns}::{name}", _shapes, lib=_library)
    return getattr(getattr(torch.ops, _library.ns), name).default


STAND_INS: dict[Callable[..., Any], Any] = {getattr(torch, name): _stand_in(name) for name in REAL}


def is_unpacked(args: tuple[Any, ...]) -> bool:
    return len(args) == 9 and isinstance(args[3], bool)


def restore(graph: fx.Graph) -> None:
    real = dict(zip(STAND_INS.values(), REAL.values(), strict=True))
    for node in graph.nodes:
        if node.target in real:
            node.target = real[node.target]
            node.meta.pop("torch_fn", None)


def lstm_states_as_in_eager() -> Any:
    """With gradients an LSTM is decomposed, and torch 2.11 then gives its last states one more dimension."""
    plain: Callable[..., Any] = decompositions.one_layer_lstm

    def layer(x: torch.Tensor, first: Any, *args: Any, **kwargs: Any) -> Any:
        output, last = plain(x, first, *args, **kwargs)
        return output, tuple(new.reshape(old.shape) for old, new in zip(first, last, strict=True))

    return mock.patch.object(decompositions, "one_layer_lstm", layer)
