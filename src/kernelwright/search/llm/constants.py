"""Constants that a candidate declares tunable, and the search over them, which asks no model."""

import re
from collections.abc import Iterator

from kernelwright.core.attempts import Attempt
from kernelwright.search.llm.tree import Tree

MOST_VARIANTS = 16
CANDIDATES_TUNED = 2
WORTH_TUNING = 0.7
"""As a share of the fastest candidate's speed."""

_VALUE = r"[-+]?[\w.]+"
_DECLARATION = re.compile(
    rf"(?m)^[^\n]*?(?:#define[ \t]+(?P<macro>\w+)[ \t]+|(?P<name>\w+)[ \t]*(?::[\w. ]+)?=[ \t]*)(?P<value>{_VALUE})"
    rf"[ \t]*[;,]?[ \t]*(?:#|//)[ \t]*tune:[ \t]*(?P<choices>{_VALUE}(?:[ \t]*,[ \t]*{_VALUE})*)[ \t]*$"
)


def declared(code: str) -> list[tuple[str, str, list[str]]]:
    """Each constant's name, value and choices."""
    return [
        (found["macro"] or found["name"], found["value"], re.findall(_VALUE, found["choices"]))
        for found in _DECLARATION.finditer(code)
    ]


def setting_of(code: str) -> str:
    return ", ".join(f"{name}={value}" for name, value, _ in declared(code))


def neighbours(code: str) -> Iterator[str]:
    """The code with one constant changed. The nearest choices of every constant come first."""
    changes = []
    for found in _DECLARATION.finditer(code):
        choices = list(dict.fromkeys(re.findall(_VALUE, found["choices"])))
        now = choices.index(found["value"]) if found["value"] in choices else -1
        changes += [(abs(at - now), found.span("value"), choice) for at, choice in enumerate(choices) if at != now]
    for _, (start, end), choice in sorted(changes):
        yield code[:start] + choice + code[end:]


def next_variant(tree: Tree) -> tuple[Attempt, str] | None:
    """A step of a hill climb from one of the fastest candidates: the untuned attempt, and new code for it."""
    ranking = [each for each in tree.ranking() if each.origin != "compiler"][:CANDIDATES_TUNED]
    for best in ranking:
        tried = {each.code for each in tree.variants(best)}
        untried = next((code for code in neighbours(best.code) if code not in tried), None)
        if untried and len(tried) <= MOST_VARIANTS and best.score >= WORTH_TUNING * ranking[0].score:
            return tree.untuned(best), untried
    return None
