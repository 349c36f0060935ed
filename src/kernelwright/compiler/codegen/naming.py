"""What a kernel and its arguments are called, and the comment that heads it."""

import re
import textwrap
from collections import Counter
from collections.abc import Sequence

from kernelwright.compiler.ir.dtypes import short_name
from kernelwright.compiler.ir.graph import Source
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.names import Names, short_op
from kernelwright.compiler.ir.values import Buffer, Load

MINOR_OPS = """getitem to float contiguous clone reshape view add iadd radd mul rmul sub rsub div truediv neg cat and or
invert tensor arange eq ne scale packed_low"""
MOST_WORDS, MOST_SOURCES, WIDTH = 7, 3, 116


def _scope(source: Source) -> str:
    """The user's class or function; the file's name for a task's `Model` and for a lambda."""
    names = [each for each in source.function.rpartition("<locals>.")[2].split(".") if each.isidentifier()]
    scope = names[0] if names and names[0] not in ("Model", "forward") else source.file.removesuffix(".py")
    return "" if "<" in scope else re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", scope).lower()


def title(kernel: Kernel) -> str:
    """Where it comes from, and what it does."""
    scopes = [_scope(each) for each in kernel.sources[: 1 if kernel.dot else None]]
    scope = re.findall(r"[a-z][a-z0-9]*", max(scopes, key=scopes.count, default=""))[:4]
    telling = [op for op in kernel.ops if op not in MINOR_OPS.split()] or (() if scope else kernel.ops or ["copy"])
    words = dict.fromkeys([*scope, *(word for op in telling[:3] for word in short_op(op).lower().split("_"))])
    return "_".join(list(words)[:MOST_WORDS])


def argument_names(kernels: Sequence[Kernel]) -> dict[Buffer, str]:
    """By role in a template; else the end of the name that it has on the host, since layers share kernels."""
    buffers = list(dict.fromkeys(buffer for each in kernels for buffer in (*each.reads, *each.writes)))
    wanted: dict[Buffer, str] = {}
    if dot := kernels[0].dot:
        for role in (each for each in dict.fromkeys(dot.roles) if not each.startswith(("exact", "computed", "logit"))):
            for suffix, part in zip(("", "_2" if role == "hidden" else "_low"), dot[role], strict=False):
                if isinstance(part, Load):
                    wanted.setdefault(part.buffer, dot.tiling.payload.nouns.get(role, role) + suffix)
    if len(kernels[-1].writes) == 1:
        wanted.setdefault(kernels[-1].writes[0], "out")
    words = {each: each.name.split("_") for each in buffers if each not in wanted}
    endings = Counter(tuple(each[-count:]) for each in words.values() for count in range(2, len(each) + 1))
    for buffer, each in words.items():
        count = next((n for n in range(2, len(each)) if len(each) > 3 and endings[tuple(each[-n:])] == 1), len(each))
        wanted[buffer] = "_".join(each[-count:])
    names = Names()
    return {buffer: names.fresh(wanted[buffer]).rstrip("_") for buffer in buffers}


def heading(kernel: Kernel) -> list[str]:
    """Its ops, its source lines and its shapes, as lines of a comment."""
    names, places = argument_names([kernel]), list(map(str, kernel.sources))

    def listed(buffers: Sequence[Buffer]) -> str:
        shapes = ("" if each.strides is None else f"[{','.join(map(str, each.shape))}]" for each in buffers)
        return ", ".join(f"{names[x]}={short_name(x.dtype)}{shape}" for x, shape in zip(buffers, shapes, strict=True))

    what = ", ".join(kernel.ops) or "copy"
    if places:
        what += f", from {', '.join(places[:MOST_SOURCES])}{' and more' if places[MOST_SOURCES:] else ''}"
    shapes = f"{listed(kernel.reads)} -> {listed(kernel.writes)}".strip()
    return [line for text in (what, shapes) for line in textwrap.wrap(text, WIDTH, break_long_words=False)]
