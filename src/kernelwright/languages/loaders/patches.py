"""The decorators of a patch."""

_REPLACED: dict = {}
_REWRITTEN: dict = {}


def replaces(step: str):
    """The function is called in place of the kernel or the op with this name."""
    return _registering(_REPLACED, step)


def rewrites(kind: str):
    """The kernels were compiled from the function, in place of the `forward` of this class. It is never called."""
    return _registering(_REWRITTEN, kind)


def _registering(functions: dict, name: str):
    if not isinstance(name, str) or name in functions:
        raise TypeError('Give each name once, in quotes, as in @replaces("topk") or @rewrites("Model")')
    return lambda function: functions.setdefault(name, function)
