"""The last touches to generated text: named constants, and lines that fit."""

import re
from collections.abc import Iterator

from kernelwright.compiler.ir.names import Names
from kernelwright.compiler.ir.sizes import varies

WIDTH = 120
_CONSTANT = re.compile(r"\b([A-Z][A-Z0-9_]*?)__(\d+)\b")
_TOKEN = re.compile(
    r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[()\[\]{}#]|//|, |(?<=') (?=')|(?<=':) | [-+&|?] | (?:and|or|if|else) """
)


def constant(name: str, value: int) -> str:
    """Stands for a number until `with_constants` declares it."""
    return str(value) if varies(value) else f"{name.upper()}__{value}"


def with_constants(function: str, is_python: bool) -> str:
    """Declares the `constant`s of a function at the top of its body."""
    names = Names(re.findall(r"\w+", function))
    found = {each: names.fresh(each[0]) for each in sorted(set(_CONSTANT.findall(function)))}
    if not found:
        return function
    if is_python:
        lines = [f"    {name}: tl.constexpr = {value}" for (_, value), name in found.items()]
    else:
        kinds = {key: "int" if int(key[1]) < 2**31 else "long" for key in found}
        groups = {kind: [f"{found[key]} = {key[1]}" for key in found if kinds[key] == kind] for kind in kinds.values()}
        lines = [f"    constexpr {kind} {', '.join(group)};" for kind, group in groups.items()]
    head, opening, body = function.partition("):\n" if is_python else ") {\n")
    return head + opening + "\n".join([*lines, _CONSTANT.sub(lambda match: found[match[1], match[2]], body)])


def wrapped(text: str, is_python: bool = True) -> str:
    return "\n".join(piece for line in text.split("\n") for piece in _pieces(line, is_python))


def _breaks(line: str, is_python: bool) -> Iterator[tuple[int, int]]:
    """Where a line may be cut, each with a cost. Python allows it only inside brackets."""
    depth = 0
    for token in _TOKEN.finditer(line):
        if token[0] == "#" or (token[0] == "//" and not is_python):
            return
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if token[0].endswith(" ") and (depth > 0 or not is_python):
            yield token.end() if token[0] == ", " else token.start() + 1, depth + 2 * (token[0] != ", ")


def _in_parts(token: re.Match[str]) -> str:
    """A long string as several, which Python joins again."""
    is_plain = token[0].startswith("'") and "\\" not in token[0] and token.string[token.start() - 1] == " "
    parts = re.findall(r".{1,80}(?: |$)|\S+ ?", token[0][1:-1]) if is_plain and len(token[0]) > 90 else []
    return " ".join(f"'{each}'" for each in parts) or token[0]


def _pieces(line: str, is_python: bool) -> Iterator[str]:
    line = _TOKEN.sub(_in_parts, line) if is_python and len(line) > WIDTH else line
    start, margin, indent = 0, "", " " * (len(line) - len(line.lstrip()) + 8)
    breaks = list(_breaks(line, is_python)) if len(line) > WIDTH else []
    while len(margin) + len(line) - start > WIDTH and (breaks := [each for each in breaks if each[0] > start]):
        end = start + WIDTH - len(margin)
        fitting = [each for each in breaks if each[0] <= end] or breaks[:1]
        cut = min(fitting, key=lambda each: (end - each[0]) + 20 * each[1])[0]
        yield margin + line[start:cut].rstrip()
        start, margin = cut, indent
    yield margin + line[start:]
