"""Written code becomes a file that stands alone: the task, the language's loader, the code, and a guard."""

import ast
import re
from dataclasses import dataclass

from kernelwright import languages, tasks
from kernelwright.core.task import Candidate, Task
from kernelwright.languages import Language
from kernelwright.languages.reading import loader
from kernelwright.llm.replies import IS_PATCH
from kernelwright.search.llm.facts import Facts

COMPILERS_HEAD = '"""Written by kernelwright.'
HEAD = '''"""A candidate put together by kernelwright.

{usage}
"""'''
FILE_USAGE = "ModelNew takes the same arguments and the same state_dict as Model."
LIVE_USAGE = "ModelNew(original) takes your module or function, shares its weights and leaves it as it is."
GUARDED = """The kernels run only for the shapes, strides, dtypes and settings that they were verified for, and only
when no gradient is needed: call it under torch.no_grad(). Any other call runs the original code."""
STANDING_ALONE = "Calls that are unlike the verified one run Model, on the weights of ModelNew."
GUARD_CALL = """_CALL = {call}
{set_up}
ModelNew.forward = _guarded(ModelNew.forward, Model.forward, _CALL, _STATE, _WEIGHTS)
ModelNew._runs_kernels = True"""
_INHERITS = re.compile(r"(?m)^class ModelNew\(\s*Model\s*\)")
_STANDS_ALONE = re.compile(r"(?m)^class ModelNew\(\s*(?:torch\.)?nn\.Module\s*\)")


def _heading(title: str) -> str:
    return f"# ---- {title} {'-' * (100 - len(title))}\n\n"


_KERNELS, _GUARD = _heading("The written kernels"), _heading("The guard")


@dataclass(frozen=True)
class Assembled:
    source: str
    lines_before: int
    """The lines above the written code, which a line number in an error includes."""


def inherits(code: str, rebase: bool = True) -> bool:
    """Whether Model is, or can be made, the base of its ModelNew. `code` must parse."""
    return is_the_compilers(code) or bool(_INHERITS.search(_rebased(code) if rebase else code))


def _rebased(code: str) -> str:
    """Models often write KernelBench's `ModelNew(nn.Module)`. If that constructs nothing, Model can be its base."""
    classes = (node for node in ast.parse(code).body if isinstance(node, ast.ClassDef) and node.name == "ModelNew")
    for node in (member for each in classes for member in each.body):
        if isinstance(node, ast.FunctionDef) and node.name == "__init__":
            statements = (ast.unparse(each) for each in node.body[ast.get_docstring(node) is not None :])
            if ast.unparse(node.args) != "self" or not all(each.startswith("super(") for each in statements):
                return code
    return _STANDS_ALONE.sub("class ModelNew(Model)", code)


def is_the_compilers(code: str) -> bool:
    """Its file, or an edit of it. That has the task and a guard already."""
    return code.startswith(COMPILERS_HEAD)


def is_patch(code: str) -> bool:
    return bool(IS_PATCH.search(code))


def helper_for(code: str, language: Language) -> str:
    """The loaders that the code uses: the language's, and those of any other that it has kernels in."""
    used = {each.name: each for each in (language, *languages.all_used_in(code))}
    return "\n\n\n".join(filter(None, (_loader_for(code, each) for each in used.values())))


def _loader_for(code: str, language: Language) -> str:
    """Empty unless the code uses a public name that it defines."""
    defined = re.findall(r"(?m)^(?:def |class |(?=\w+ =))([A-Za-z]\w*)", language.helper)
    is_needed = not set(defined).isdisjoint(re.findall(r"\w+", code))
    return _heading(f"The loader of {language.name}") + language.helper if is_needed else ""


def with_loader(code: str) -> str:
    """A user's own file, with the loader that it calls and lacks. Its lines keep their numbers where they can."""
    try:
        body = ast.parse(code).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return code
    helper = "\n".join(each.helper for each in languages.all_used_in(code))
    called = [each for each in re.findall(r"(?m)^def ([A-Za-z]\w*)", helper) if re.search(rf"(?<![\w.]){each}\(", code)]
    if not called or any(re.search(rf"\b(def|as|import)\b.*\b{each}\b|\b{each} *=", code) for each in called):
        return code
    statements = (x for x in body if not isinstance(x, ast.Expr) and getattr(x, "module", "") != "__future__")
    if (first := next(statements, None)) is None:
        return code
    lines, is_simple = code.split("\n"), isinstance(first, ast.Import | ast.ImportFrom | ast.Assign)
    at = min(each.lineno for each in (first, *getattr(first, "decorator_list", ()))) - 1
    lines[at] = (
        f"exec({helper!r}, _loader := {{}}); globals().update(_loader)" + ("; " if is_simple else "\n") + lines[at]
    )
    return "\n".join(lines)


def patch_helper(code: str, language: Language) -> str:
    return "\n\n\n".join(filter(None, [loader("patches"), helper_for(code, language)]))


def with_patch(source: str, code: str, language: Language) -> Assembled:
    """`source` is what the compiler made with the patch."""
    helper = patch_helper(code, language)
    above = f"{source.rstrip()}\n\n\n{_heading('Helpers of the patch')}{helper}\n\n\n{_KERNELS}"
    return Assembled(f"{above}{code.rstrip()}\n", above.count("\n"))


def assemble(code: str, task: Task, facts: Facts, language: Language, rebase: bool = True) -> Assembled:
    """`code` must parse. Without `rebase`, a ModelNew that does not name Model as its base is judged with no guard."""
    helper = helper_for(code, language)
    if is_the_compilers(code):
        head, quotes, rest = code[3:].partition('"""\n')
        if not helper:
            return Assembled(code, 0)
        return Assembled(f'"""{head}{quotes}\n{helper}\n{rest}', helper.count("\n") + 2)
    code, live, guarded = _rebased(code) if rebase else code, bool(task.pickle_path), inherits(code, rebase)
    usage = f"{LIVE_USAGE if live else FILE_USAGE}\n\n{GUARDED if guarded else STANDING_ALONE * rebase}"
    original = f"{loader('live')}\n\n\nModel = _live_model()" if live else tasks.standalone_source(task).rstrip()
    original += "\n\n\n_MODEL = Model" * (rebase and not guarded)  # the written code may define its own
    top = [HEAD.format(usage=usage), f"{_heading('The original model')}import torch\n{original}", helper, _KERNELS]
    above = "\n\n\n".join(filter(None, top))
    guard = GUARD_CALL.format(call=facts.call, set_up=facts.set_up)
    guard = guard if guarded else f"ModelNew = _guarded_alone(ModelNew, _MODEL, {facts.terms})"
    ending = [loader("guards"), guard] * (guarded or rebase) + ["ModelNew = _drop_in(ModelNew)"] * (live and guarded)
    below = f"\n\n{_GUARD}" + "\n\n\n".join(ending) + "\n" if ending else ""
    return Assembled(above + code + below, above.count("\n"))


def written_part(source: str) -> str:
    """Of a file that `assemble` made. Any other is all written."""
    if _KERNELS not in source:
        return source
    return source.partition(_KERNELS)[2].partition(_GUARD)[0].strip("\n") + "\n"


def pasteable(candidate: Candidate) -> str:
    """The written part of a file that parses, with the files that it imports and without script code."""
    code = written_part(candidate.source)
    if is_the_compilers(code):
        return code
    return tasks.standalone_source(Task(name=candidate.name, source=code, siblings=candidate.siblings))
