"""Other offsets, lengths, tables, masks and routings. Each keeps what the task's own inputs show of their structure."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from kernelwright.referee.calls.inputs import Inputs, View
from kernelwright.referee.reference.modes import OpMode
from kernelwright.referee.reference.oracle import Case, Oracle, OutsideDomain

ROUTING_OPS: tuple[str, ...] = (
    "nonzero",
    "index_add",
    "index_add_",
    "scatter_add",
    "scatter_add_",
    "bincount",
    "_unique2",
    "histc",
)
ROUTING_OPS += ("scatter_reduce", "scatter_reduce_", "index_reduce", "index_reduce_", "index_put", "index_put_")
WRITING_OPS = ("index_put", "index_put_", "index_copy", "index_copy_", "_index_put_impl_")
MARK = -0x5A5A5A5
"""What an integer holds that was never written."""


class _MarkUnwritten(OpMode):
    def on_op(self, name: str, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if "empty" in name and (result.dtype.is_floating_point or result.dtype.itemsize >= 4):
            result.fill_(torch.nan if result.dtype.is_floating_point else MARK)
        return result


def _marks(tensors: dict[str, Tensor]) -> int:
    found = (x != x if x.dtype.is_floating_point else x == MARK for x in tensors.values() if x.dtype.itemsize > 1)
    return sum(int(each.sum()) for each in found)


@dataclass(eq=False)
class _Integers:
    """One argument, and a copy of its values on the host."""

    view: View
    values: Tensor
    is_constant: bool


class Structure:
    def __init__(self, oracle: Oracle, constant_buffers: list[int]) -> None:
        self.oracle, self.random = oracle, random.Random(oracle.seed)
        inputs = oracle.meta_inputs
        plain = [leaf for leaf in inputs.leaves if isinstance(leaf, View)]
        alone = [x for x in plain if x.shape and sum(x.buffer == other.buffer for other in inputs.views) == 1]
        views = [x for x in alone if inputs.buffers[x.buffer].dtype in (torch.int32, torch.int64) and all(x.stride)]
        masks = [x for x in alone if inputs.buffers[x.buffer].dtype == torch.bool and all(x.stride) and self.selects]
        drawn = oracle.draw(0) if views or masks else inputs

        def copied(views: list[View]) -> list[_Integers]:
            found = (_Integers(x, x.of(drawn.buffers).cpu().long(), x.buffer in constant_buffers) for x in views)
            return [each for each in found if each.values.numel() > 1]

        self.integers, self.masks = copied(views), copied(masks)
        self.sizes = {size for each in plain if each not in views for size in each.shape}
        self.numbers = {each for each in (*inputs.leaves, *oracle.settings) if type(each) is int}

    @property
    def selects(self) -> bool:
        """Whether the reference may take rows by a mask. Attention has no one answer for a row that is all hidden."""
        return self.oracle.traits.reads_on_host and not self.oracle.traits.fused_attention

    @cached_property
    def offsets(self) -> list[_Integers]:
        """They rise from 0 to a size of another argument. With steps of 1 throughout, they may always have those."""

        def are_offsets(x: Tensor) -> bool:
            is_rising = x.dim() == 1 and len(x) > 2 and int(x[0]) == 0 and bool((x.diff() >= 0).all())
            return is_rising and int(x[-1]) in self.sizes and int(x.diff().max()) > 1

        return [each for each in self.integers if are_offsets(each.values)]

    @cached_property
    def lengths(self) -> list[_Integers]:
        """Vectors that the task never varies, with a count for each row of something else."""
        rows = {x.shape[0] - extra for x in self.oracle.meta_inputs.views if x.shape for extra in (0, 1)}
        vectors = (x for x in self.integers if x.is_constant and x.values.dim() == 1 and x.values.min() > 1)
        tables = {len(each.values) for each in self.integers if each.values.dim() == 2}

        def are_lengths(x: Tensor) -> bool:
            return len(x.unique()) == 1 or (len(x) in tables and len(self.integers) == 2)

        return [
            x
            for x in vectors
            if (len(x.values) in rows and (self.tied(x) or are_lengths(x.values)))
            or (len(self.integers) == 1 and int(x.values.sum()) in self.sizes)
        ]

    def tied(self, lengths: _Integers) -> bool:
        return any(torch.equal(each.values.diff(), lengths.values) for each in self.offsets)

    @property
    def fixed_buffers(self) -> list[int]:
        """Those that would lose their meaning if they were shuffled."""
        padded = (each for each in self.integers if each.values.dim() == 2 and self.is_padded(each.values))
        return [each.view.buffer for each in (*filter(self.tied, self.lengths), *padded)]

    def is_padded(self, table: Tensor) -> bool:
        """Whether it is a block table whose rows end in a filler."""
        has_lengths = any(x.values.dim() == 1 and len(x.values) - len(table) in (0, 1) for x in self.integers)
        return has_lengths and bool(table[:, -1].min() < 0 or (table[:, 1:] == 0).any())

    def probes(self) -> Iterator[tuple[str, Callable[[], Case]]]:
        changes = {
            "sequences of other lengths": self.other_lengths(),
            "empty sequences": self.empty_sequences(),
            "a table in another order": self.other_tables(),
            "one route for every row": self.one_route(),
            "repeated indices": self.repeated_indices(),
            "masks that select nothing": self.even_masks(False),
            "masks that select everything": self.even_masks(True),
        }
        for name, new in changes.items():
            if new := [(old, values) for old, values in new if not torch.equal(old.values, values)]:
                yield name, lambda name=name, new=new: self.case(name, new)  # type: ignore[misc]

    def case(self, name: str, changes: list[tuple[_Integers, Tensor]]) -> Case:
        inputs: Inputs = self.oracle.draw(0)
        own = self.oracle.watched(self.oracle.case(name, inputs), _MarkUnwritten())
        marks, sizes = _marks(own), [each.numel() for each in own.values()]
        del own
        for old, values in changes:
            old.view.of(inputs.buffers).copy_(values)
        found = self.oracle.watched(case := self.oracle.case(name, inputs), _MarkUnwritten())
        if sizes != [each.numel() for each in found.values()]:
            raise OutsideDomain("the result then has another size")
        if _marks(found) > marks:
            raise OutsideDomain("the reference then leaves part of its result unwritten, or gives NaN")
        return case

    @property
    def may_grow(self) -> bool:
        """Not if a table or a number may hold the greatest length."""
        longest = {int(each.values.diff().max()) for each in self.offsets}
        has_table = any(each.values.dim() > 1 for each in self.integers)
        return not has_table and longest.isdisjoint(self.numbers)

    def with_steps(self, change: Callable[[list[int]], list[int]]) -> list[tuple[_Integers, Tensor]]:
        """All offsets must be alike, since those of queries and of keys may be bound to each other."""
        if not self.offsets or any(not torch.equal(each.values, self.offsets[0].values) for each in self.offsets):
            return []
        count, tied = len(self.offsets[0].values) - 1, list(filter(self.tied_to_offsets, self.integers))
        if any(len(x.values) == count and x not in tied for x in self.integers):  # other lengths, or a table
            return []
        steps = torch.tensor(change(self.offsets[0].values.diff().tolist()))
        starts = torch.cat([steps.new_zeros(1), steps.cumsum(0)])
        return [(each, starts) for each in self.offsets] + [(each, steps) for each in tied]

    def tied_to_offsets(self, each: _Integers) -> bool:
        return each.values.dim() == 1 and self.tied(each)

    def other_lengths(self) -> list[tuple[_Integers, Tensor]]:
        def uneven(steps: list[int]) -> list[int]:
            self.random.shuffle(steps)
            for at in range(1, len(steps), 2) if self.may_grow else ():
                moved = self.random.randrange(max(steps[at], 1) // 2 + 1)
                steps[at - 1 : at + 1] = steps[at - 1] + moved, steps[at] - moved
            return steps

        if self.offsets:
            return self.with_steps(uneven) or self.other_keys()
        if len(self.lengths) != 1:
            return []
        (lengths,) = self.lengths
        steps = lengths.values.tolist()
        if sum(steps) in self.sizes and self.may_grow and self.numbers.isdisjoint(steps):  # they share one tensor
            return [(lengths, torch.tensor(uneven(steps)))]
        if sum(steps) in self.sizes:
            return []
        return [(lengths, torch.tensor([steps[0], *(self.random.randint(1, each) for each in steps[1:])]))]

    def other_keys(self) -> list[tuple[_Integers, Tensor]]:
        """Of two offsets, those with the longer sequences change. Each stays at least as long as its partner."""
        if len(self.offsets) != 2 or len(self.integers) != 2 or not self.may_grow:
            return []
        queries, keys = sorted(self.offsets, key=lambda each: int(each.values[-1]))
        if len(queries.values) != len(keys.values) or (spare := keys.values.diff() - queries.values.diff()).min() < 0:
            return []
        starts = keys.values.clone()
        for at in range(1, len(spare), 2):
            starts[at] += self.random.randint(1, int(spare[at])) if spare[at] else 0
        return [(keys, starts)]

    def empty_sequences(self) -> list[tuple[_Integers, Tensor]]:
        def emptied(steps: list[int]) -> list[int]:
            for at in {0, len(steps) - 1} if len(steps) > 2 else {0}:
                steps[len(steps) // 2], steps[at] = steps[len(steps) // 2] + steps[at], 0
            return steps

        return self.with_steps(emptied) if self.offsets and self.may_grow else []

    def other_tables(self) -> list[tuple[_Integers, Tensor]]:
        """Pages and slots that are numbered in order. Each keeps its place in the table, and gets another's number."""
        found, writes = [], not set(WRITING_OPS).isdisjoint(self.oracle.traits.ops)
        for each in (each for each in self.integers if each.is_constant and each not in self.offsets):
            table = each.values
            is_paged = table.dim() == 2 and any(len(x.values) == len(table) for x in self.lengths)
            is_slots = table.dim() == 1 and writes and not self.offsets and bool((table.diff() > 0).all())
            if (is_paged or is_slots) and len(used := table[table > 0].unique()) > 1:
                numbers = torch.tensor(self.random.sample(used.tolist(), len(used)))
                found.append(
                    (
                        each,
                        torch.where(
                            table > 0, numbers[torch.searchsorted(used, table).clamp(max=len(used) - 1)], table
                        ),
                    )
                )
        return found

    def one_route(self) -> list[tuple[_Integers, Tensor]]:
        """Every row chooses as the first does, if the reference selects or sums by indices that already repeat."""
        routes = [x for x in self.integers if x.values.min() >= 0 and 2 * len(x.values.unique()) <= x.values.numel()]
        are_columns = len(routes) == len(self.integers) and len({x.values.shape for x in routes}) == 1  # as of edges
        if set(ROUTING_OPS).isdisjoint(self.oracle.traits.ops) or not are_columns:
            return []
        return [(x, x.values[:1].expand_as(x.values)) for x in routes if len(x.values) > 2 and x not in self.offsets]

    def repeated_indices(self) -> list[tuple[_Integers, Tensor]]:
        """Every other row is a copy of the one before, if the reference sums by indices that happen not to repeat."""

        def are_scattered(x: Tensor) -> bool:
            """Neither a permutation nor in order, which would be distinct by design."""
            is_sparse = len(x.unique()) == x.numel() <= int(x.max() - x.min())
            return len(x) > 1 and is_sparse and bool(x.min() >= 0 and (x.flatten().diff() < 0).any())

        traits, are_columns = self.oracle.traits, len({x.values.shape for x in self.integers}) == 1
        if not traits.sums_by_index or traits.stores_by_index or not are_columns:
            return []
        found = (each for each in self.integers if are_scattered(each.values))
        return [(each, each.values[torch.arange(len(each.values)) // 2 * 2]) for each in found]

    def even_masks(self, value: bool) -> list[tuple[_Integers, Tensor]]:
        """Of those that the task draws at random. Padding may always leave a token, and a fixed count may be meant."""

        def is_random(mask: _Integers) -> bool:
            steps, again = mask.values.diff(), mask.view.of(self.oracle.draw(1).buffers)
            is_padding = bool((steps <= 0).all() or (steps >= 0).all())
            return not (mask.is_constant or is_padding) and int(again.sum()) != int(mask.values.sum())

        return [(each, torch.full_like(each.values, value)) for each in filter(is_random, self.masks)]
