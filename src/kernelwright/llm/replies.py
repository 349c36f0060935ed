"""Getting code, a choice or a number out of whatever a model wrote."""

import ast
import re
import textwrap
from collections.abc import Iterable

_THINKING = re.compile(r"(?s)\A(?:(?:(?!```).)*?<(?:think|thinking)>)?(.*)</(?:think|thinking)>")
_UNFINISHED_THINKING = re.compile(r"(?s)\A\s*<(?:think|thinking)>(.*)")
_FENCE = re.compile(r"(?ms)^[ \t]*(`{3,}|~{3,})[ \t]*([\w+#-]*)[^\n]*\n(.*?)(?:^[ \t]*\1[ \t]*$|\Z)")
_EDIT = re.compile(r"(?ms)^<{5,} SEARCH[ \t]*\n(.*?)^={5,}[ \t]*\n(.*?)^>{5,} REPLACE")
_DEFINES = re.compile(r"(?m)^(?:class ModelNew\b|def ModelNew\b|ModelNew\s*=)")
_PATCHES = r"(?:@(?:replaces|rewrites)\(|(?:SCHEDULES|CHOICES|SHOW)\s*=)"
IS_PATCH = re.compile(rf"(?m)\A(?![\s\S]*{_DEFINES.pattern.removeprefix('(?m)')})[\s\S]*?^{_PATCHES}")


class NoCode(Exception):
    """The reply holds no candidate. The text is for the model to read."""


def without_reasoning(text: str) -> tuple[str, str]:
    """The reasoning, and the rest. Some chat templates open the tag themselves, so that only its end is seen."""
    text = text.replace("\r\n", "\n")
    found = _THINKING.match(text) or _UNFINISHED_THINKING.match(text)
    return (found[1].strip(), text[found.end() :].strip()) if found else ("", text)


def candidate_in(reply: str, parent: str = "", cut_off: bool = False, may_patch: bool = False) -> str:
    """The file that a reply gives whole, in parts, or as edits to `parent`. One with ModelNew goes before a patch."""
    edits = _EDIT.findall(reply) if parent else []
    fences = list(_FENCE.finditer(_EDIT.sub("", reply)))
    if cut_off:
        fences = [fence for fence in fences if fence[0].rstrip().endswith(fence[1])]
    blocks = [textwrap.dedent(fence[3]) for fence in fences if fence[2].lower() in ("", "py", "python", "python3")]
    patches = [at for at, block in enumerate(blocks) if may_patch and not edits and IS_PATCH.search(block)]
    if whole := [at for at, block in enumerate(blocks) if _DEFINES.search(block)] or patches:
        return _with_its_parts(blocks[whole[-1]], blocks[: whole[-1]])
    if cut_off:
        raise NoCode("The reply was cut off at the token limit. Think less, and write shorter code.")
    if edits:
        return _edited(parent, edits)
    if (_DEFINES.search(reply) or (may_patch and IS_PATCH.search(reply))) and _top_level_names(reply):
        return reply
    if not reply.strip():
        raise NoCode("The reply was empty.")
    raise NoCode("The reply has no Python code block that defines ModelNew" + ", and no patch" * may_patch + ".")


def _with_its_parts(main: str, earlier: list[str]) -> str:
    """Earlier blocks are kept if they define a name that the file uses and lacks. The rest are drafts or prose."""
    for block in reversed(earlier):
        lacking = set(re.findall(r"\w+", main)) - _top_level_names(main) - {"Model"}
        if not _DEFINES.search(block) and _top_level_names(block) & lacking:
            main = f"{block.rstrip()}\n\n\n{main}"
    return main


def _top_level_names(source: str) -> set[str]:
    try:
        body = ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return set()
    names = set()
    for statement in body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            names.add(statement.name)
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            names |= {alias.asname or alias.name.partition(".")[0] for alias in statement.names}
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            stored = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
            names |= {node.id for node in stored if isinstance(node.ctx, ast.Store)}
    return names


def _edited(source: str, edits: Iterable[tuple[str, str]]) -> str:
    for old, new in edits:
        old, new = old.removesuffix("\n"), new.removesuffix("\n")
        if (count := source.count(old)) != 1:
            raise NoCode(f"A SEARCH text must occur exactly once in the file. This occurs {count} times:\n{old[:400]}")
        source = source.replace(old, new)
    return source


def choice_in(reply: str, choices: list[str]) -> str:
    """The choice that a reply names first, with -ise or -ize; failing that, the first choice."""
    found = re.search(rf"(?i)\b({'|'.join(map(re.escape, choices))})\b", re.sub(r"(?i)ize\b", "ise", reply))
    return found[1].lower() if found else choices[0]


def chance_in(reply: str) -> float:
    """The last number from 0 to 100, as a share; failing that, a half."""
    numbers = [value for value in map(float, re.findall(r"\d+(?:\.\d+)?", reply)) if value <= 100]
    return numbers[-1] / 100 if numbers else 0.5
