"""Reads a function's bytecode, to tell what it will call next."""

import dis
import functools
import inspect
from types import CodeType, FrameType
from typing import Any

IDLE = ("NOP", "NOT_TAKEN", "EXTENDED_ARG", "PUSH_NULL", "PRECALL", "CACHE")
LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME")
CALLS = ("CALL", "CALL_METHOD", "CALL_FUNCTION")


@functools.lru_cache(256)
def _next_call(code: CodeType, offset: int) -> tuple[str, ...]:
    """The names in `a.b.c()`, if that is all that follows the call at `offset`, whose result is dropped or named."""
    steps: list[tuple[str, Any]] = []
    for each in dis.get_instructions(code):
        if each.offset <= offset or each.opname in IDLE:
            continue
        if each.opname == "JUMP_FORWARD":
            offset = each.argval - 1
        elif each.opname == "STORE_FAST_LOAD_FAST":
            steps += zip(("STORE_FAST", "LOAD_FAST"), each.argval, strict=True)
        else:
            steps.append((each.opname, each.argval))
        if each.opname in CALLS:
            break
    match steps:
        case [("POP_TOP" | "STORE_FAST" | "STORE_DEREF", stored), (load, str(root)), *attributes, (call, 0)]:
            is_chain = load.startswith(LOADS) and all(op in ("LOAD_ATTR", "LOAD_METHOD") for op, _ in attributes)
            if is_chain and call in CALLS and root != stored:
                return root, *(name for _, name in attributes)
    return ()


def owner_of_next_call(frame: FrameType, method: str) -> Any:
    """The object whose `method` the frame calls, with no arguments, as soon as its present call returns. Or None."""
    names = _next_call(frame.f_code, frame.f_lasti)
    if names[1:][-1:] != (method,) or inspect.isroutine(frame.f_trace):  # a debugger may stop in between
        return None
    owner = frame.f_locals.get(names[0], frame.f_globals.get(names[0]))
    for name in names[1:-1]:
        owner = inspect.getattr_static(owner, name, None)
    return owner
