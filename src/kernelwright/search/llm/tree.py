"""A search's attempts and how they descend from each other. All that a strategy knows is a query over this."""

from collections.abc import Iterable, Iterator

from kernelwright.core.attempts import Attempt

GAIN = 1.02
"""The referee's own spread is about 2%, so a smaller gain is not called one."""


class Tree:
    """Immutable, so threads can share one."""

    def __init__(self, attempts: Iterable[Attempt] = ()) -> None:
        self._attempts = dict(sorted({each.number: each for each in attempts}.items()))

    def with_(self, attempt: Attempt) -> "Tree":
        return Tree([*self, attempt])

    def __iter__(self) -> Iterator[Attempt]:
        return iter(self._attempts.values())

    def __getitem__(self, number: int) -> Attempt:
        return self._attempts[number]

    def __contains__(self, number: int) -> bool:
        return number in self._attempts

    @property
    def written(self) -> list[Attempt]:
        """The trials: one for each reply that was to hold a candidate."""
        return [each for each in self if each.origin in ("model", "agent")]

    def resolved(self, attempt: Attempt) -> Attempt:
        """For a duplicate, the attempt that was judged in its place."""
        return attempt if attempt.duplicate_of is None else self[attempt.duplicate_of]

    def untuned(self, attempt: Attempt) -> Attempt:
        """The attempt whose constants the tuner changed to get this one."""
        return self[attempt.parents[0]] if attempt.origin == "tuner" else attempt

    def variants(self, attempt: Attempt) -> list[Attempt]:
        """Every setting of its constants that has been tried."""
        return [each for each in self if self.untuned(each).number == self.untuned(attempt).number]

    def ranking(self) -> list[Attempt]:
        """Accepted attempts, the fastest first, each with its best constants."""
        best: dict[int, Attempt] = {}
        for each in sorted((each for each in self if each.accepted), key=lambda each: -each.score):
            best.setdefault(self.untuned(each).number, each)
        return list(best.values())

    def best_written(self) -> Attempt | None:
        return next((each for each in self.ranking() if self.untuned(each).origin in ("model", "agent")), None)

    def children(self, attempt: Attempt) -> list[Attempt]:
        family = {each.number for each in self.variants(attempt)}
        return [each for each in self.written if each.parents and each.parents[0] in family]

    def failures_in_a_row(self, attempt: Attempt) -> int:
        """Up its line of parents."""
        if attempt.accepted:
            return 0
        return 1 + (self.failures_in_a_row(self[attempt.parents[0]]) if attempt.parents else 0)

    def paid(self, attempt: Attempt) -> bool:
        """Whether it gained on its parent."""
        return attempt.score > GAIN * (self[attempt.parents[0]].score if attempt.parents else 0)
