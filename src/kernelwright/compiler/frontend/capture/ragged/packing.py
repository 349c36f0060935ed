"""`torch.nn.utils.rnn`. A packed sequence stays padded, under a mask, and a recurrent layer runs on all its rows."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils import rnn

from kernelwright.compiler.frontend.capture.ragged.batched import (
    Batched,
    as_number,
    lifted,
    retiled,
    rule,
)
from kernelwright.compiler.frontend.capture.ragged.context import Unsupported, refuse, spread, storage_of, tracer
from kernelwright.compiler.frontend.capture.ragged.dims import Dim, known_dim
from kernelwright.compiler.frontend.capture.ragged.dispatch import dispatch, leaves, mapped, real
from kernelwright.compiler.frontend.capture.ragged.numbers import Listed, Number, Symbolic
from kernelwright.compiler.frontend.capture.ragged.sequences import Appended, Split
from kernelwright.compiler.frontend.symbolic_sizes import hint

MOST_PADDING = 4
"""If the bound on the longest sequence would give more rows for each real one, the host reads its length."""
ALIGNMENT = 8
EMPTY = "Length of all samples has to be greater than 0, but found an element in 'lengths' that is <= 0"
UNSORTED = "`lengths` array must be sorted in decreasing order when `enforce_sorted` is True"
TOO_LONG = "An element in 'lengths' is greater than the number of steps in the input"


class BatchSizes(Symbolic):
    """Only the first of them is known."""

    EAGER_TYPE, PUBLIC = Tensor, ("device",)
    __slots__ = ("dim", "lengths", "longest", "on_host", "valid")
    device = torch.device("cpu")

    def __init__(self, lengths: Tensor, on_host: Tensor, steps: int) -> None:
        """`lengths` are sorted, and `on_host` are as they were given."""
        self.lengths, self.on_host, self.longest = lengths, on_host, as_number(lengths[:1])
        self.valid = tracer().arange(steps)[:, None] < lengths
        self.dim = Dim.masked(self.valid.reshape(1, -1))

    def __getitem__(self, index: Any) -> Any:
        return self.valid.shape[1] if type(index) is int and index == 0 else self._unknown()

    def packed(self, x: Tensor) -> Batched:
        return Batched(x.flatten(0, 1)[None], [self.dim, *x.shape[2:]])

    def padded(self, data: Any, value: float = 0) -> Tensor:
        """(step, sequence, ...)"""
        return retiled(lifted(_current(data)), 0, self.dim).filled(value)[0].unflatten(0, self.valid.shape)


def _current(value: Any) -> Any:
    return value.real if isinstance(value, Batched) and value.real is not None else value


def _begin(*values: Any) -> None:
    trace = tracer()
    if trace.is_conditional or trace.step:
        refuse("it packs or pads sequences in a loop or under a condition on data")
    if any(isinstance(x, Batched) and x.real is None and x.version != x.memory.version for x in values):
        refuse("it reads a view that depends on data after a write to the same memory")
    trace.has_data = True


def _site() -> str:
    frame = sys._getframe(2)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _packed(x: Any, lengths: Tensor, enforce_sorted: bool) -> rnn.PackedSequence:
    """From (step, sequence, ...). Lengths are checked on the host, so that bad ones raise at once, as in eager."""
    trace, order = tracer(), None
    if lengths.shape != (x.shape[1],):
        refuse("it has another number of lengths than of sequences")
    given, lengths = lengths.cpu(), lengths.to(trace.device)
    torch._assert_async((given > 0).all(), EMPTY)
    if isinstance(x, Batched):
        if x.ragged != [0] or not x.tiled or x.tiled.first is None:
            refuse("it packs a tensor that is ragged in another way than its steps")
        trace.assume(lengths <= x.tiled.counts)
        x = x.data[0]
    else:
        torch._assert_async((given <= x.shape[0]).all(), TOO_LONG)
    if enforce_sorted:
        torch._assert_async((given[:-1] >= given[1:]).all(), UNSORTED)
    else:
        lengths, order = lengths.sort(descending=True, stable=True)
        x = x.index_select(1, order)
    sizes: Any = BatchSizes(lengths, given.clone(), x.shape[0])
    data: Any = sizes.packed(x.clone())
    return rnn.PackedSequence(data, sizes, order)


def pack_padded_sequence(input: Any, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True) -> Any:
    _begin(input)
    if isinstance(lengths, Appended | Listed) or any(isinstance(each, Number) for each in leaves(lengths)):
        lengths = dispatch(torch.tensor, (lengths,), {"device": tracer().device})
    elif isinstance(lengths, Tensor) and lengths.device.type != "cpu":
        refuse("the lengths of packed sequences are not on the CPU")
    x = _current(input).transpose(0, 1) if batch_first else _current(input)
    with tracer().inside():
        lengths = torch.as_tensor(lengths, device="cpu") if isinstance(lengths, list | tuple) else real(lengths)
        return _packed(x, lengths.long(), enforce_sorted)


def _up_to(length: Number, x: Tensor, site: str) -> Any:
    """Its first steps. If ragged steps fail, all are assumed to be wanted, as where the longest sequence set them."""
    trace = tracer()
    if site in trace.strategy.guarded:
        trace.assume(length.data == x.shape[0])
        return x
    trace.tried.append(site)
    dim = known_dim(length)
    dim = dim if dim and dim.first is not None and dim.rows == x.shape[0] else Dim.dense(length, x.shape[0])
    return Batched(x[None], [dim, *x.shape[1:]])


def pad_packed_sequence(
    sequence: Any, batch_first: bool = False, padding_value: float = 0.0, total_length: Any = None
) -> Any:
    if not isinstance(sizes := sequence.batch_sizes, BatchSizes):
        return rnn.pad_packed_sequence(sequence, batch_first, padding_value, total_length)
    _begin(sequence.data)
    trace, site = tracer(), _site()
    with trace.inside():
        x, order, steps = sizes.padded(sequence.data, padding_value), sequence.unsorted_indices, sizes.valid.shape[0]
        x, total = x if order is None else x.index_select(1, order), as_number(total_length)
        if isinstance(total, Number):
            trace.assume((sizes.longest.data <= total.data) & (total.data <= steps))
        elif total is not None and (hint(steps) is None or total != steps):
            if hint(steps) is None or total < steps:
                trace.assume(sizes.longest.data <= total)
            x = F.pad(x, (*[0, 0] * (x.dim() - 1), 0, total - steps), value=padding_value)
        if hint(steps) is None and total is None:
            trace.assume(sizes.longest.data == steps)
        elif total is None or isinstance(total, Number):
            x = _up_to(sizes.longest if total is None else total, x, site)
        return _laid_out(x, batch_first, order is None), sizes.on_host.clone()


def _laid_out(x: Any, batch_first: bool, is_by_step: bool) -> Any:
    if isinstance(x, Batched):
        x = Batched(x.data.transpose(1, 2), [x.sizes[1], x.sizes[0], *x.sizes[2:]]) if batch_first else x
        x.lies_by_rows = is_by_step
        return x
    x = x.contiguous() if is_by_step else x
    x = x.transpose(0, 1) if batch_first else x
    x = x if is_by_step else x.contiguous()
    tracer().made[storage_of(x)] = tracer().scope.fresh[storage_of(x)] = x
    return x


def _padded(sequences: Appended | Split, value: float, is_left: bool, site: str) -> tuple[Any, Tensor]:
    """(step, sequence, ...), and the lengths."""
    trace = tracer()
    if isinstance(sequences, Split) and sequences.axis == 0:
        whole, lengths, starts = sequences.whole, sequences.sizes.tensor.long(), sequences.starts.tensor
        limit = capacity = whole.shape[0]
    elif isinstance(sequences, Appended) and sequences.scope and sequences.scope.active is None:
        x = sequences.tensor
        if not x.tiled or x.ragged != [0] or sequences.count > 1 or x.version != x.memory.version:
            refuse("it pads tensors that are ragged in another way than their steps")
        lengths, limit, capacity = x.tiled.counts, x.tiled.limit, x.tiled.capacity
    else:
        refuse("the number of sequences that it pads depends on data")
    longest, count = as_number(lengths.amax()), lengths.shape[0]
    steps: Any = limit
    if is_read := count * hint(limit) > MOST_PADDING * hint(capacity) and site not in trace.strategy.guarded:
        trace.tried.append(site)
        torch._check((steps := longest.data[0].item()) >= 0)
    position = trace.arange(steps)[:, None] - (longest.data - lengths) * is_left
    if isinstance(sequences, Split):
        rows = whole[(starts + position).clamp(0, limit - 1)]
    else:
        rows = x.at(trace.arange(count), position)
    rows = torch.where(spread((position >= 0) & (position < lengths), rows.dim()), rows, rows.new_full((), value))
    return rows if is_read else Batched(rows[None], [Dim.dense(longest, limit), *rows.shape[1:]]), lengths


def pad_sequence(
    sequences: Any, batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Any:
    if not isinstance(sequences, Appended | Split) or padding_side not in ("left", "right"):
        return dispatch(torch._C._nn.pad_sequence, (list(sequences), batch_first, padding_value, padding_side), {})
    _begin()
    site = _site()
    with tracer().inside():
        return _laid_out(_padded(sequences, padding_value, padding_side == "left", site)[0], batch_first, False)


def pack_sequence(sequences: Any, enforce_sorted: bool = True) -> Any:
    if not isinstance(sequences, Appended | Split):
        return pack_padded_sequence(pad_sequence(sequences), [len(each) for each in sequences], False, enforce_sorted)
    _begin()
    site = _site()
    with tracer().inside():
        x, lengths = _padded(sequences, 0, False, site)
        return _packed(x, lengths, enforce_sorted)


def _sequence(*args: Any, **kwargs: Any) -> rnn.PackedSequence:
    with tracer().inside():
        return rnn.PackedSequence(*args, **kwargs)


SUBSTITUTES: dict[int, Callable[..., Any]] = {
    **{
        id(getattr(rnn, x.__name__)): x
        for x in (pack_padded_sequence, pad_packed_sequence, pad_sequence, pack_sequence)
    },
    id(rnn.PackedSequence): _sequence,
}


def _with_switch(x: Tensor, weight: Tensor, is_padding: Tensor, signs: Sequence[int]) -> tuple[Tensor, Tensor]:
    """With another feature, which is set in the padding and then saturates each gate that has a sign."""
    is_narrow = x.dtype == torch.float16 or torch.is_autocast_enabled(x.device.type)
    more, gate = ALIGNMENT - x.shape[2] % ALIGNMENT, tracer().arange(len(weight)) // (len(weight) // len(signs))
    column = sum((gate == at) * sign for at, sign in enumerate(signs) if sign) * 2.0 ** (15 if is_narrow else 60)
    pairs = ((x, is_padding), (weight, column[:, None]))  # type: ignore[index]
    x, weight = (torch.cat([old, F.pad(new.to(old.dtype), (0, more - 1))], -1) for old, new in pairs)
    return x, weight


@rule("lstm gru rnn_tanh rnn_relu")
def recurrent(func: Any, data: Any, sizes: Any, hidden: Any, weights: Any, *settings: Any) -> Any:
    """Each layer and direction runs on its own, and backwards on sequences that are reversed within their lengths.

    Past its end, an LSTM's gates keep its memory as it is. A ReLU is held at zero, since its state could overflow.
    """
    if not isinstance(sizes, BatchSizes):
        raise Unsupported("it runs a recurrent layer on a ragged tensor")
    _begin()
    has_biases, layers, dropout, trains, is_bidirectional = settings
    if dropout and trains and layers > 1:
        refuse("it draws random numbers for packed sequences")
    states, signs = mapped(real, hidden), {"lstm": (-1, 1, 0, 0), "rnn_relu": (-1,)}.get(func.__name__)
    states, directions = [states] if isinstance(states, Tensor) else list(states), 1 + is_bidirectional
    (steps, count), each, last = sizes.valid.shape, len(weights) // (layers * directions), []
    time, sequence = tracer().arange(steps)[:, None], tracer().arange(count)
    backwards = (
        torch.where(sizes.valid, sizes.lengths - 1 - time, time).clamp(max=steps - 1) * count + sequence
    ).flatten()
    ends = (sizes.lengths - 1).clamp(0, steps - 1) * count + sequence

    def ordered(x: Tensor, is_reversed: int) -> Tensor:
        return x.flatten(0, 1).index_select(0, backwards).view(x.shape) if is_reversed else x

    for layer in range(layers):
        x, outputs = sizes.padded(data), []
        for at in range(layer * directions, (layer + 1) * directions):
            given, (weight, *others) = ordered(x, at % directions), weights[at * each : (at + 1) * each]
            given, weight = _with_switch(given, weight, ~sizes.valid[..., None], signs) if signs else (given, weight)
            first = [state[at : at + 1] for state in states]
            own = (first if first[1:] else first[0], [weight, *others], has_biases, 1, 0.0, trains, False, False)
            output, _, *memory = func(given, *own)
            last.append([output.flatten(0, 1).index_select(0, ends)[None], *memory])
            outputs.append(ordered(output, at % directions))
        data = sizes.packed(torch.cat(outputs, 2))
    return data, *map(torch.cat, zip(*last, strict=True))
