"""The state of one trace: the predicate and the loop that ops are under, and what has been assumed of the data."""

import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor

MAX_UNROLLED = 160
"""Branches and ragged sizes in one trace. Each costs a few dozen ops."""


class Refused(BaseException):
    """The trace cannot go on in this way. The traced code cannot catch it."""


class Unsupported(Refused):
    """No rule covers this use of an op. Outside loops and branches, PyTorch can still be given it."""


class Restart(BaseException):
    """The strategy has changed."""


class NeedsExample(BaseException):
    """A branch needs a guard, for the side that real data takes."""


def refuse(reason: str) -> NoReturn:
    raise Refused(reason)


@dataclass
class Peeling:
    """What traces have shown of a loop over time."""

    head: int = 0
    tail: int = 0
    """Steps at each end that run in turn."""
    changed: set[int] = field(default_factory=set)


@dataclass
class Strategy:
    """What earlier traces of a call have shown. Loops and branches go by their places in the source."""

    vectorised: set[str] = field(default_factory=set)
    unrolled: set[str] = field(default_factory=set)
    guarded: set[str] = field(default_factory=set)
    sides: dict[str, set[bool]] | None = None
    """Those that each branch takes on the example."""
    limits: dict[int, int] = field(default_factory=dict)
    """For the nth size that nothing bounds where it is made, the most that its uses allow. At ~n, that of its sum."""
    rolls: bool = False
    """Whether a loop over time is traced once, unless it is `not_rolled`."""
    not_rolled: set[str] = field(default_factory=set)
    peeled: dict[str, Peeling] = field(default_factory=lambda: defaultdict(Peeling))
    written: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """For a loop whose steps depend on data: the variables whose tensors it changes in place."""
    unbound: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """And those that it cannot carry from step to step."""
    growing: set[str] = field(default_factory=set)
    """Loops that append to a list under a condition on data."""
    awaited: set[tuple[str, str]] = field(default_factory=set)
    """Each variable that gets its type in a loop's first step, with the place where the loop is assumed not to end."""
    guarded_in: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """For each loop, the branches that got their guards while it was traced once."""
    trained: dict[tuple[str, int], set[int]] = field(default_factory=dict)
    """Its states that need a gradient only after a step."""


@dataclass(eq=False)
class Iterations:
    """All those of a vectorised loop. Tensors go by their storage."""

    count: int
    is_dry: bool = False
    """The body runs only to show what it carries, so it writes and assumes nothing."""
    outer: "Iterations | None" = None
    """The loop round it. Its own count is then that of both, with the outer index the slower."""
    read: set[int] = field(default_factory=set)
    written: dict[int, Any] = field(default_factory=dict)
    """Each with a key. Writes with the same one can be reordered across iterations."""


@dataclass
class Condition:
    """Whether a gradient takes some path in eager: through a side of a branch, or from a loop's result to a source."""

    flag: Tensor
    site: str = ""
    """If it could get a guard instead."""
    test: object = None
    loop: Iterations | None = None
    """If it has a flag for each iteration."""


@dataclass(eq=False)
class Scope:
    loop: Iterations | None = None
    active: Tensor | None = None
    """Whether the code runs: one flag, or one for each iteration."""
    site: str = ""
    dims: dict[Any, Any] = field(default_factory=dict)
    fresh: dict[int, Any] = field(default_factory=dict)
    """The storages and containers that were made in it, which nothing outside can see."""
    serial: int | None = None
    """If it is the body of a loop whose steps depend on data. That runs under no predicate."""
    test: object = None
    """The same for the two sides of a branch."""
    condition: int | None = None
    """Its place among the trace's, once it has an op with a gradient."""
    is_test: bool = False
    """It is the later part of an `and` or an `or`, of which only the truth counts."""

    @property
    def count(self) -> int:
        return self.loop.count if self.loop else 1


def storage_of(tensor: Tensor) -> int:
    with torch._C.DisableTorchFunction():
        return int(tensor.untyped_storage()._cdata)


class Tracer:
    def __init__(self, strategy: Strategy, device: torch.device, dispatch: Callable[..., Any]) -> None:
        self.strategy, self.device, self.dispatch = strategy, device, dispatch
        self.scopes = [Scope()]
        self.assumed: list[Tensor] = []
        self.required: list[Tensor] = []
        """Indices are in range. That alone is no reason to read a flag on the host."""
        self.is_inside = False
        """Whether a rule is running, whose ops are traced as they are."""
        self.is_users_op = False
        self.has_data = False
        self.candidates: list[str] = []
        """The open loops that could be vectorised, the outermost first."""
        self.tried: list[str] = []
        """The vectorised loops and predicated branches that have another way, in the order that they began."""
        self.made: dict[int, Tensor] = {}
        self.versions: Counter[int] = Counter()
        self.merged: dict[int, list[tuple[Tensor | None, int]]] = {}
        """For the value of a variable after a branch: the storage that it has in eager, under each condition."""
        self.frozen: set[int] = set()
        """Storages that may not be written, since a copy stands for them."""
        self.containers: dict[int, Any] = {}
        """The lists and dicts that the traced code has made."""
        self.routes = 0
        """The size of the latest table of choices, such as tokens' experts. It bounds what a loop selects in all."""
        self.unbounded = self.unrolled = 0
        self.limits: dict[int, int] = {}
        self.loops: set[str] = set()
        self.serials = itertools.count()
        self.inputs: list[Any] = []
        """The call's tensors and parameters."""
        self.is_training = False
        """Whether the call has gradients, though some of its code may be under `no_grad`."""
        self.dropped: dict[str, str] = {}
        """Variables that have no value because a loop may have ended, each with the place of that."""
        self.lists: dict[int, str] = {}
        """By id, the lists of the open loops that can be left early, with their loops."""
        self.conditions: list[Condition] = []
        self.conditional: dict[int, set[int]] = defaultdict(set)
        """By their numbers, autograd's nodes that eager makes only if these of the `conditions` hold."""
        self.derived: dict[Any, Any] = {}
        """Flags and conditions that have been made from the `conditions`."""
        self.operands: dict[int, tuple[Iterations, Any]] = {}
        """Those that stand for an op's operand in a vectorised loop, with the loop and the Dim of its tiles."""
        self.comprehensions: list[Any] = []
        self.originals: dict[Any, Any] = {}
        """The functions that are running rewritten code, with their own."""
        self.rewritten: set[int] = set()
        self.replaced: list[tuple[Any, Any]] = []
        self.stand_ins: list[tuple[Any, Any]] = []
        """Each module that was stacked, with what took its place."""
        self.observed: dict[str, set[bool]] | None = None
        """If the tensors are real, and the run only notes which sides the branches take."""
        self.kept: list[Any] = []
        """Objects that are known by id."""
        self.rolled: list[tuple[str, int]] = []
        """The loops over time so far, with their lengths."""
        self.step: Any = None
        """The body of the one that is open."""
        self.intercept: Callable[..., Any] = dispatch
        """Sees each op first, once there is such a loop."""
        self.slots = itertools.count()
        self.pieces: dict[tuple[int, ...], tuple[Any, Tensor, int, int | None]] = {}
        """By their ids, the many pieces of a tensor: they, the tensor, the dimension and their length."""

    @property
    def scope(self) -> Scope:
        return self.scopes[-1]

    @property
    def is_conditional(self) -> bool:
        return len(self.scopes) > 1

    @property
    def bodies(self) -> tuple[int, ...]:
        """The open loops whose steps depend on data."""
        return tuple(each.serial for each in self.scopes if each.serial is not None)

    @contextlib.contextmanager
    def inside(self) -> Iterator[None]:
        before, self.is_inside = self.is_inside, True
        try:
            yield
        finally:
            self.is_inside = before

    @property
    def ignores_gradients(self) -> bool:
        """Whether the code is under `no_grad`, in a call that has gradients."""
        return self.is_training and not torch.is_grad_enabled()

    def keeping_gradients(self) -> Any:
        """For ops where eager has none, and only hands a tensor on."""
        return torch.enable_grad() if self.ignores_gradients else contextlib.nullcontext()

    def aliases(self, storage: int) -> set[int]:
        """It, and all that it may be in eager."""
        found, pending = set[int](), [storage]
        while pending:
            if (each := pending.pop()) not in found:
                found.add(each)
                pending += [source for _, source in self.merged.get(each, ())]
        return found

    def arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self.device)

    def assume(self, holds: Tensor, is_masked: bool = False, is_index: bool = False) -> None:
        """A call for which it is false runs the original. Unless it `is_masked`, it has a value for each iteration."""
        scope = self.scope
        if not (scope.loop and scope.loop.is_dry):
            holds = holds if is_masked or scope.active is None else holds | ~scope.active
            (self.required if is_index else self.assumed).append(holds.all())

    def note_conditional(self, numbers: Sequence[int], scopes: Sequence[Scope]) -> None:
        """Eager makes these nodes of autograd's only if the innermost of the scopes runs."""
        for scope in itertools.takewhile(lambda each: each.active is not None, reversed(scopes)):
            assert scope.active is not None
            if scope.condition is None:
                scope.condition, site = len(self.conditions), "" if self.bodies or scope.loop else scope.site
                self.conditions.append(Condition(scope.active, site, scope.test, scope.loop))
            for number in numbers:
                self.conditional[number].add(scope.condition)

    def depends_on_data(self) -> None:
        """Called for each ragged size and each branch. The loop round it is better traced once."""
        if self.candidates and not self.scope.loop:
            self.strategy.vectorised.add(self.candidates[0])
            raise Restart
        self.unrolled += 1
        if self.unrolled > MAX_UNROLLED:
            refuse("a long loop depends on data, and its iterations on each other")

    def next_limit(self) -> tuple[int, int]:
        """The number of a size that nothing bounds yet, and its limit. The first trace only looks for that."""
        self.unbounded += 1
        if not (limit := self.strategy.limits.get(self.unbounded - 1, 2)):
            raise Unsupported("nothing bounds a size that depends on data")
        return self.unbounded - 1, limit

    def note_limit(self, number: int, limit: int) -> None:
        self.limits[number] = min(self.limits.get(number, limit), limit)

    def by_iteration(self, data: Tensor) -> Tensor:
        """With a value for each iteration of the innermost loop, if it has one for each of an outer loop's."""
        loop = self.scope.loop
        if loop and loop.outer and 1 < data.shape[0] < loop.count:
            with self.inside():
                return data.repeat_interleave(loop.count // data.shape[0], 0)
        return data

    def changes(self, holder: Any) -> None:
        """Python's state cannot change under a predicate, or once for many iterations."""
        if self.is_conditional and id(holder) not in self.scope.fresh:
            if id(holder) in self.lists and not self.scope.loop:
                self.strategy.growing.add(self.lists[id(holder)])
                raise Restart
            refuse("it changes a Python object under a condition on data")


CURRENT: ContextVar[Tracer] = ContextVar("tracer")


def tracer() -> Tracer:
    return CURRENT.get()


def spread(flags: Tensor, rank: int) -> Tensor:
    """With dimensions of size 1 after its own."""
    return flags if flags.dim() == rank else flags.reshape(*flags.shape, *[1] * (rank - flags.dim()))
