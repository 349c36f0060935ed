"""What a user asks of a model search. Checking it sends nothing."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationError

from kernelwright import languages
from kernelwright.core.errors import UsageError
from kernelwright.core.policy import Policy
from kernelwright.core.record import Record
from kernelwright.core.task import Candidate
from kernelwright.languages import Language, building
from kernelwright.llm.client import Model, open_model
from kernelwright.llm.prompts import Prompts
from kernelwright.search.evaluator import LOCAL, Evaluator
from kernelwright.search.llm.strategies import DEFAULT_STRATEGY, STRATEGIES
from kernelwright.toolchain import sandbox

Dollars = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class ModelSearch(Record):
    """Fields are named after their options. Never store one: its address may hold a password."""

    llm: str | None = None
    """Without a model, `start` is only judged and tuned."""
    llm_url: str | None = Field(None, repr=False)
    llm_key_env: str | None = Field(None, repr=False)
    llm_options: dict[str, Any] = {}
    llm_timeout: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 600.0
    llm_parallel: Annotated[int, Field(ge=1, le=256)] | None = None
    strategy: str = DEFAULT_STRATEGY
    start: Candidate | None = None
    max_trials: Annotated[int, Field(ge=0)] = 40
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    max_cost: Dollars | None = None
    price: tuple[Dollars, Dollars] | None = None
    precheck: bool = False
    prompts: Path | None = None
    reference: str = ""
    """The source of a live module, which its pickled task lacks."""
    comparison: Path | None = None
    """The folder of a comparison of strategies. They share the compiler's results there, and no memory."""


MODEL_OPTIONS = tuple(name for name in ModelSearch.model_fields if name not in ("start", "reference", "comparison"))


def search_from(options: dict[str, Any]) -> ModelSearch | None:
    """None if neither a model nor a kernel to start from is given."""
    given = {name: value for name, value in options.items() if value is not None}
    if "llm" not in given and (needless := [name for name in given if name != "start"]):
        raise UsageError(f"{_flag(needless[0])} is for a search with a language model", "Add --llm MODEL.")
    if given.get("strategy", DEFAULT_STRATEGY) not in STRATEGIES:
        raise UsageError(f"There is no strategy named {given['strategy']!r}", f"Choose from: {', '.join(STRATEGIES)}.")
    try:
        return ModelSearch.model_validate(given) if given else None
    except ValidationError as error:
        problem = error.errors()[0]
        raise UsageError(f"Bad value for {_flag(str(problem['loc'][0]))}", f"{problem['msg']}.") from None


def _flag(field: str) -> str:
    return "--llm-option" if field == "llm_options" else f"--{field.replace('_', '-')}"


@dataclass(frozen=True)
class Prepared:
    settings: ModelSearch
    model: Model | None
    prompts: Prompts
    language: Language
    requires_language: bool
    """The language was asked for, so a candidate without a working kernel in it is refused."""
    is_port: bool


def prepare(settings: ModelSearch, language: str | None, policy: Policy, evaluator: Evaluator = LOCAL) -> Prepared:
    """Raises UsageError for whatever is wrong with the settings, before any work is spent."""
    device = policy.device
    given = settings.start and languages.used_in(settings.start.source)
    runs_here = given and device.partition(":")[0] in languages.find(given).devices
    target = languages.find(language or (given if given and runs_here else languages.native(device)), device)
    is_port = bool(given) and given != target.name
    if is_port and settings.llm is None:
        raise UsageError(f"Porting a kernel from {given} to {target.name} needs a model", "Add --llm MODEL.")
    if settings.start and not is_port and (problem := building.syntax_error(settings.start.source)):
        raise UsageError(f"Cannot start from {settings.start.path or settings.start.name}: {problem}", "Mend it.")
    prompts, model = Prompts(settings.prompts), None
    if settings.llm is not None:
        model = open_model(
            settings.llm,
            settings.llm_url,
            settings.llm_options,
            settings.price,
            settings.llm_timeout,
            settings.llm_key_env,
        )
        if settings.max_cost is not None and model.price is None:
            raise UsageError(f"--max-cost needs the price of {settings.llm}", "Give it with --price INPUT,OUTPUT.")
        evaluator.on_device(sandbox.require_isolation, policy.allow_unconfined)
    evaluator.on_device(building.toolchain, target.name)
    return Prepared(settings, model, prompts, target, bool(language) or is_port, is_port)
