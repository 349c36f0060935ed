"""The options of a search with a language model."""

import json
from typing import TYPE_CHECKING, Any

from kernelwright.cli.options import Terms, option, path_from, with_group
from kernelwright.core.errors import UsageError

if TYPE_CHECKING:
    from kernelwright.core.task import Candidate
    from kernelwright.search.llm.settings import ModelSearch

_STRATEGIES = "mixed (the default), sample, refine, judge, plan, tree or evolve. bench compares several, with commas."

with_model = with_group(
    "model",
    {
        "llm": option(str | None, "--llm", "Let this language model go on from the compiler.", metavar="MODEL"),
        "llm_url": option(str | None, "--llm-url", "Its server, such as http://localhost:8000/v1.", metavar="URL"),
        "llm_key_env": option(str | None, "--llm-key-env", "The variable that holds its key.", metavar="NAME"),
        "strategy": option(str | None, "--strategy", _STRATEGIES, metavar="NAME"),
        "max_trials": option(int | None, "--max-trials", "Candidates to ask for. Default: 40.", metavar="N"),
        "max_tokens": option(int | None, "--max-tokens", "Tokens in and out, for each task.", metavar="N"),
        "max_cost": option(float | None, "--max-cost", "US dollars, for each task.", metavar="USD"),
        "price": option(str | None, "--price", "US dollars for a million tokens.", metavar="INPUT,OUTPUT"),
        "llm_parallel": option(int | None, "--llm-parallel", "Candidates under way. Default: up to 4.", metavar="N"),
        "llm_timeout": option(float | None, "--llm-timeout", "Limit for a reply. Default: 600.", metavar="SECONDS"),
        "llm_options": option(
            list[str] | None, "--llm-option", "A field of each request, such as temperature=0.7.", metavar="NAME=VALUE"
        ),
        "precheck": option(bool, "--precheck", "Let the model guess which waiting candidate to judge first."),
        "prompts": option(str | None, "--prompts", "Templates that replace ours: see `prompts`.", metavar="DIR"),
    },
)


def searches_from(given: Terms, start: "Candidate | None") -> "list[ModelSearch | None]":
    """One for each strategy that is named, and at least one."""
    from kernelwright.search.llm.settings import search_from

    fields = {**given, "start": start, "llm_options": dict(map(_field, given.get("llm_options", ()))) or None}
    if "prompts" in given:
        fields["prompts"] = path_from(given["prompts"])
    if "price" in given:
        fields["price"] = given["price"].split(",")
        if len(fields["price"]) != 2:
            raise UsageError("--price takes two numbers", "Give dollars for a million tokens in and out, such as 3,15.")
    names = dict.fromkeys(map(str.strip, given["strategy"].split(","))) if "strategy" in given else [None]
    return [search_from({**fields, "strategy": name}) for name in names]


def _field(setting: str) -> tuple[str, Any]:
    name, equals, value = setting.partition("=")
    if not name or not equals:
        raise UsageError("--llm-option takes NAME=VALUE", "Give one such as temperature=0.7.")
    try:
        return name, json.loads(value, parse_constant=str)
    except ValueError:
        return name, value
    except RecursionError:
        raise UsageError(f"--llm-option {name} is nested too deeply", "Flatten it.") from None
