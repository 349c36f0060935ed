"""Copying into generated files only the helpers that they use."""

import ast
import functools
import re
import symtable
from collections.abc import Callable, Sequence
from importlib import resources

Definition = tuple[set[str], str]
"""The names that some text defines, and that text."""


@functools.cache
def read(package: str, file: str) -> str:
    return resources.files(package).joinpath(file).read_text(encoding="utf-8")


@functools.lru_cache(maxsize=256)
def global_names(source: str) -> frozenset[str]:
    """The globals that Python source reads."""
    names, tables = set[str](), [symtable.symtable(source, "generated.py", "exec")]
    while tables:
        table = tables.pop()
        tables += table.get_children()
        names.update(each.get_name() for each in table.get_symbols() if each.is_global() and each.is_referenced())
    return frozenset(names)


def _cpp_words(source: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", re.sub(r"//[^\n]*", "", source)))


def _needed(definitions: Sequence[Definition], text: str, uses: Callable[[str], frozenset[str]]) -> list[str]:
    words, chosen = set(uses(text)), set[int]()
    while more := {at for at, (names, _) in enumerate(definitions) if names & words} - chosen:
        chosen |= more
        words.update(*(uses(definitions[at][1]) for at in more))
    return [definitions[at][1] for at in sorted(chosen)]


@functools.cache
def _python_definitions(package: str, file: str) -> list[Definition]:
    source = read(package, file)
    lines, definitions = re.sub(r"  # (noqa|type): .*", "", source).split("\n"), []
    for node in ast.parse(source).body[1:]:
        if isinstance(node, ast.ImportFrom) and str(node.module).startswith("kernelwright."):
            continue  # that file's helpers are copied too
        first = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])
        text = "\n".join(lines[first - 1 : node.end_lineno])
        symbols = symtable.symtable(text, file, "exec").get_symbols()
        definitions.append(({each.get_name() for each in symbols if each.is_assigned() or each.is_imported()}, text))
    return definitions


def python_helpers(package: str, files: str | Sequence[str], text: str) -> str:
    """The imports and top-level definitions of some source files that the Python source `text` needs."""
    files = [files] if isinstance(files, str) else files
    definitions = [each for file in files for each in _python_definitions(package, file)]
    needed = _needed(definitions, text, global_names)
    imports = {each for each in needed if each.startswith(("import ", "from "))}
    head = "\n".join(sorted(imports, key=lambda line: (line.startswith("from "), line)))
    return "\n\n\n".join(filter(None, [head, *(each for each in needed if each not in imports)]))


class Headers:
    """A language's helpers. A template adds its own after those that they use."""

    def __init__(self, package: str, *files: str) -> None:
        self.text, self.names = "", set[str]()
        self.add(package, *files)

    def add(self, package: str, *files: str) -> None:
        """Each file starts with a comment, which is left out."""
        self.text += "".join(text[text.index("\n/// ") :] for text in (read(package, file) for file in files))
        self.names = _cpp_names(self.text)


def _cpp_names(header: str) -> set[str]:
    return {name for line in re.findall(r"(?m)^/// (.*)", header) for name in line.split()}


def cpp_helpers(header: str, text: str) -> str:
    """The paragraphs of a header that `text` needs. Each starts with `/// name name ...`."""
    paragraphs = (block.partition("\n") for block in re.split(r"(?m)^/// ", header)[1:])
    return "\n\n".join(_needed([(set(names.split()), body.strip()) for names, _, body in paragraphs], text, _cpp_words))
