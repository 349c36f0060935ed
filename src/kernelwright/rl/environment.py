"""A batch of conversations in which a model writes a kernel, reads the verdict and tries again."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from kernelwright.core.errors import UsageError
from kernelwright.core.verdict import Verdict
from kernelwright.llm import replies as reading
from kernelwright.llm.prompts import Prompts
from kernelwright.rl.judges import Judge, LocalJudge
from kernelwright.rl.problem import Message, Problem
from kernelwright.rl.remote import RemoteJudge
from kernelwright.rl.rewards import Reward
from kernelwright.rl.task_list import Tasks, readers_of
from kernelwright.search.llm.candidate_evaluator import unbuilt

USUAL_OPTIONS = {"baselines": ("eager",), "require_kernel": True}
Key = TypeVar("Key")
Value = TypeVar("Value")


@dataclass(frozen=True)
class Step:
    """What came of one reply."""

    messages: list[Message]
    """The conversation so far. Unless it is done, it ends with the prompt for the next reply."""
    reward: float | None
    """None if the verdict says nothing of the candidate."""
    done: bool
    verdict: Verdict
    code: str
    """What the reply held, with its edits made. Empty if it held none."""


@dataclass(frozen=True)
class _Episode:
    task: str
    messages: list[Message]
    code: str = ""
    turns: int = 0
    done: bool = False


class Environment:
    """`reset` starts a batch of episodes, and `step` judges one reply for each.

    With `url`, the verdicts come from that `kernelwright serve`. `options` are those of `kernelwright.verify`.
    """

    def __init__(
        self,
        tasks: Tasks,
        *,
        max_turns: int = 3,
        reward: Callable[[Verdict], float | None] | None = None,
        language: str | None = None,
        device: str | None = None,
        url: str | None = None,
        token: str | None = None,
        jobs: int | None = None,
        prompts: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        for name, count in (("max_turns", max_turns), ("jobs", 1 if jobs is None else jobs)):
            if not isinstance(count, int) or count < 1:
                raise UsageError(f"{name} is {count!r}", "Give a whole number above 0.")
        self._readers = readers_of(tasks)
        self._prompts = Prompts(None if prompts is None else Path(prompts).expanduser())
        if token and url is None:
            raise UsageError("A token is for a server", "Give its url too.")
        options = USUAL_OPTIONS | options
        self._judge: Judge = (
            LocalJudge(device, language, options) if url is None else RemoteJudge(url, token, device, options)
        )
        self._language = language
        self._max_turns, self._reward, self._jobs = max_turns, reward or Reward(), jobs or self._judge.usual_jobs
        self._problems: dict[str, Problem] = {}
        self._episodes: list[_Episode] = []

    @property
    def tasks(self) -> list[str]:
        """Their names."""
        return list(self._readers)

    def reset(self, tasks: Iterable[str] | None = None) -> list[list[Message]]:
        """Start an episode for each name, or for each task, and give their opening messages. Names may repeat."""
        self._episodes = self._begun(self.tasks if tasks is None else [tasks] if isinstance(tasks, str) else tasks)
        return [_copied(episode.messages) for episode in self._episodes]

    def step(self, replies: Sequence[str | None]) -> list[Step | None]:
        """Judge each episode's reply. One that is done, or whose reply is None, stays as it is and gives None.

        If this raises, no episode has moved, so the same call can be made again.
        """
        if all(episode.done for episode in self._episodes):
            raise UsageError("No episode is under way", "Call reset() first.")
        self._episodes, steps = self._advanced(self._episodes, replies)
        return steps

    def _begun(self, tasks: Iterable[str]) -> list[_Episode]:
        names = list(tasks)
        if unknown := [name for name in names if name not in self._readers]:
            raise UsageError(f"There is no task named {unknown[0]!r}", f"The first are: {', '.join(self.tasks[:3])}.")
        self._problems |= self._each(self._opened, (name for name in names if name not in self._problems))
        return [_Episode(name, self._problems[name].opening()) for name in names]

    def _opened(self, name: str) -> Problem:
        return Problem(self._readers[name](), self._judge, self._language, self._prompts)

    def _advanced(
        self, episodes: list[_Episode], replies: Sequence[str | None]
    ) -> tuple[list[_Episode], list[Step | None]]:
        texts = _checked(replies, len(episodes))
        texts = {at: text for at, text in texts.items() if not episodes[at].done}
        codes, verdicts = dict.fromkeys(texts, ""), {}
        for at, text in texts.items():
            try:
                codes[at] = reading.candidate_in(reading.without_reasoning(text)[1], episodes[at].code)
            except reading.NoCode as lack:
                verdicts[at] = unbuilt(str(lack))
        entries = {at: (episodes[at].task, codes[at]) for at in texts if at not in verdicts}
        judged = self._each(lambda entry: self._problems[entry[0]].verdict(entry[1]), entries.values())
        verdicts |= {at: judged[entry] for at, entry in entries.items()}
        moved = {at: self._turn(episodes[at], text, codes[at], verdicts[at]) for at, text in texts.items()}
        after = [moved.get(at, (episode, None)) for at, episode in enumerate(episodes)]
        return [episode for episode, _ in after], [step for _, step in after]

    def _turn(self, episode: _Episode, reply: str, code: str, verdict: Verdict) -> tuple[_Episode, Step]:
        turns, latest = episode.turns + 1, code or episode.code
        done = turns >= self._max_turns or verdict.degenerate or verdict.verdict == "unusable_task"
        messages = [*episode.messages, {"role": "assistant", "content": reply}]
        if not done:
            messages.append(self._problems[episode.task].follow_up(verdict, latest))
        step = Step(_copied(messages), self._reward(verdict), done, verdict, code)
        return _Episode(episode.task, messages, latest, turns, done), step

    def _each(self, work: Callable[[Key], Value], keys: Iterable[Key]) -> dict[Key, Value]:
        """Equal keys are worked on once, so equal code earns equal rewards, free of the clock's noise."""
        distinct = list(dict.fromkeys(keys))
        pool = ThreadPoolExecutor(self._jobs)
        try:
            return dict(zip(distinct, pool.map(work, distinct), strict=True))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def _checked(replies: Sequence[str | None], count: int) -> dict[int, str]:
    """Those that are text, by their place. Half of a surrogate pair, which no file can hold, is replaced."""
    if isinstance(replies, str) or len(replies) != count:
        found = "one text" if isinstance(replies, str) else f"{len(replies)} replies"
        raise UsageError(f"step got {found} for {count} episodes", "Give a list with one reply, or None, for each.")
    if others := [each for each in replies if not isinstance(each, str | None)]:
        raise UsageError(f"A reply is a {type(others[0]).__name__}", "Give the text that the model wrote.")
    return {at: each.encode(errors="replace").decode() for at, each in enumerate(replies) if each is not None}


def _copied(messages: list[Message]) -> list[Message]:
    return [dict(message) for message in messages]
