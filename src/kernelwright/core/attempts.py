"""What a language model or an agent wrote, and what it took to get it."""

from typing import Literal

from kernelwright.core.record import Record
from kernelwright.core.verdict import Verdict


class Exchange(Record):
    """One request to a model and what came back. A failed request has a `problem` and no reply."""

    search: str
    attempt: int | None = None
    purpose: str
    """The name of the prompt's template."""
    model: str
    system: str
    prompt: str
    reply: str = ""
    reasoning: str = ""
    cut_off: bool = False
    refusal: str = ""
    """Why the model, or the provider's filter, would not answer."""
    problem: str | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    """Reasoning included."""
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    """These two are the input tokens that were read from the provider's cache, and written to it."""
    estimated: bool = False
    """The server gave no token counts, so these are upper estimates."""
    cost_usd: float | None = None
    seconds: float = 0.0
    elapsed_s: float = 0.0
    """The search's clock when it ended. The clock runs on across resumed runs."""


class Attempt(Record):
    """A candidate in a search's tree. It is stored when it is written, and again with its verdict."""

    search: str
    number: int
    task: str
    language: str
    origin: Literal["compiler", "user", "model", "tuner", "agent", "memory"]
    move: str = ""
    parents: tuple[int, ...] = ()
    optimisation: str = ""
    plan: str = ""
    code: str = ""
    """As written: without the task, the language's loader or the guards."""
    source: str = ""
    """The whole file that was judged."""
    compilation: str = ""
    """For a patch: what the compiler made of it, as the JSON of a Compilation."""
    promise: float = 0.5
    """The pre-check's guess that it is right and fast, which only orders the queue."""
    duplicate_of: int | None = None
    verdict: Verdict | None = None
    elapsed_s: float = 0.0

    @property
    def accepted(self) -> bool:
        return bool(self.verdict and self.verdict.accepted)

    @property
    def pending(self) -> bool:
        return self.verdict is None and self.duplicate_of is None

    @property
    def score(self) -> float:
        """Speed-up over eager PyTorch in the same verdict, which cancels drift. 0 unless it was accepted."""
        return speedup_over_eager(self.verdict) if self.verdict else 0.0


def speedup_over_eager(verdict: Verdict) -> float:
    if not verdict.accepted or not verdict.time_ms:
        return 0.0
    return verdict.baselines_ms.get("eager", 0.0) / verdict.time_ms


def speed_to_beat(result: Verdict) -> float:
    """Eager PyTorch itself can always be had, so a result that seems slower only met with noise."""
    return max(1.0, speedup_over_eager(result))


class Precedent(Record):
    """A verified kernel that later prompts may show."""

    task: str
    language: str
    category: str
    ops: tuple[str, ...]
    code: str
    score: float
    in_model: bool = False
    """As in the verdict that gave its score."""
    server: str = ""
    """The host whose model was shown its task. No other is shown the kernel."""
    steps: dict[str, str] = {}
    """For code that beat the compiler: the names of the steps that it stood in for, by their keys."""


class Payoff(Record):
    """What one kind of optimisation gained, once, on one kind of task."""

    language: str
    category: str
    optimisation: str
    reward: float


class ModelUse(Record):
    """A model search in figures, over all the runs that it was resumed in."""

    model: str
    strategy: str
    language: str
    stopped: str
    """The budget or rule that ended it."""
    problem: str | None = None
    """Why the model could not be asked any more, if that ended it."""
    trials: int
    accepted: int
    duplicates: int
    best_speedup: float | None
    """Of the fastest candidate that the model wrote, over eager PyTorch."""
    won: bool
    """Whether model_new.py is the model's work."""
    pass_at_k: dict[str, float] = {}
    """Only for independent samples."""
    requests: int
    input_tokens: int
    output_tokens: int
    cached_tokens: int = 0
    estimated: bool
    cost_usd: float | None
    """None where no price is known."""
    seconds: float
