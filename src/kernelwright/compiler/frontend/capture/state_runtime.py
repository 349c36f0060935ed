"""The guard on a module's Python state. Generated files get a copy, and capture describes values with the same code."""

import collections
import contextvars
import enum
import functools
import gc
import hashlib
import importlib
import inspect
import itertools
import operator
import sys
import types
import weakref
from typing import Any, NamedTuple

import torch

_ABSENT = object()
_PATCHED = (torch.nn.Module, "__init__")  # by torch.compile, for good
_REGISTERED = ("_parameters", "_buffers", "_modules")


def _short_digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=6).hexdigest()


def _is_standard(module: Any) -> bool:
    """Whether a Python module's code is known by name, whatever its version."""
    package = str(module).partition(".")[0]
    return package in ("torch", "numpy", "typing_extensions") or (
        package in sys.stdlib_module_names and package != "__main__"
    )


def _constant_text(value: Any) -> str | None:
    """Text that tells an immutable value from every other: 2 from 2.0, and 0.0 from -0.0."""
    kind = type(value)
    if kind in (tuple, frozenset, torch.Size):
        items: list[Any] = list(map(_constant_text, value))
        if None in items:
            return None
        return f"{kind.__name__ * (kind is not tuple)}({', '.join(sorted(items) if kind is frozenset else items)})"
    if value is None or value is ... or value is NotImplemented or kind in (bool, int, float, complex, str, bytes):
        return repr(value)
    if kind.__module__ == "numpy" and "generic" in (each.__name__ for each in kind.__mro__):
        return f"{value.dtype}({value!s})"
    names = (
        "dtype device layout memory_format finfo iinfo range slice Pattern Decimal UnionType GenericAlias _tuplegetter"
    )
    is_plain = kind.__name__ in names.split() or kind.__module__ in ("typing", "numpy.dtypes")
    is_plain |= "__entries" in vars(kind)  # an enum of pybind11's
    return repr(value) if is_plain and _is_standard(kind.__module__) else None


def _bytecode_digest(code: types.CodeType) -> str:
    """The same wherever the code stands in its file."""
    constants = [
        _bytecode_digest(each) if type(each) is types.CodeType else _constant_text(each) for each in code.co_consts
    ]
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_argcount, code.co_kwonlyargcount
    return _short_digest(repr((code.co_code, code.co_exceptiontable, constants, names)).encode())


@functools.cache
def _source_digest(code: types.CodeType) -> str:
    try:
        return _short_digest(inspect.getsource(code).strip().encode())
    except (OSError, SyntaxError):
        return "-"


def _own_bases(kind: type) -> list[type]:
    """Without the classes that only add kernels, and FSDP2's, which does its work in hooks."""
    own = (each for each in kind.__mro__ if "_runs_kernels" not in vars(each) and each is not object)
    sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    return [each for each in own if not (sharded in (each, each.__bases__[0]) and _is_standard(each.__module__))]


def _wrapper_settings(wrapper: Any) -> list[str]:
    """What a decorator such as `torch.autocast` or `torch.vmap` was given."""
    texts = []
    for value in map(_cell_value, wrapper.__closure__ or ()):
        if hasattr(value := getattr(value, "__self__", value), "__enter__"):
            value = (type(value).__name__, *(getattr(value, each, None) for each in ("mode", "_enabled", "fast_dtype")))
        texts.append(_constant_text(value) or "")
    return sorted(filter(None, texts))


def _signature(value: Any) -> str:
    """What a value is, in any process. Its parts have signatures of their own."""
    kind = type(value)
    if (text := _constant_text(value)) is not None:
        return text if len(text) <= 60 else f"{text[:30]}... {_short_digest(text.encode(errors='replace'))}"
    if value is _ABSENT or issubclass(kind, torch.Tensor):
        return "absent" if value is _ABSENT else "tensor"
    if issubclass(kind, type):
        names = (f"{each.__module__}." * _is_standard(each.__module__) + each.__name__ for each in _own_bases(value))
        return f"class {' '.join(names)}"
    if kind is types.FunctionType:
        if _is_standard(value.__globals__.get("__name__")):
            code = value.__code__.co_qualname
            name = f"{value.__module__}.{code}{f' as {value.__name__}' * (not code.endswith(value.__name__))}"
            return name if _is_standard(value.__module__) else " ".join([code, *_wrapper_settings(value)])
        return f"function {_bytecode_digest(value.__code__)} {_source_digest(value.__code__)}"
    if issubclass(kind, types.ModuleType):
        return f"module {value.__name__}" if _is_standard(value.__name__) else "module"
    if issubclass(kind, enum.Enum):
        return f"{kind.__name__}.{value._name_}"
    if base := next((each for each in (int, float, str) if issubclass(kind, each)), None):
        return f"instance {base.__repr__(value)}"
    if kind.__name__ == "ndarray":
        return f"{value.dtype} array {value.shape} {value.strides} {_short_digest(value.tobytes())}"
    if kind is torch.jit.ScriptFunction:
        return f"torch.jit.script {_short_digest(value.code.encode())}"
    is_wrapper = kind in (types.MethodType, staticmethod) or kind.__module__ == "functools"
    if _is_standard(kind.__module__) and callable(value) and not is_wrapper and hasattr(value, "__name__"):
        home = getattr(value, "__module__", None) or getattr(value, "__objclass__", kind).__name__
        return f"{home}.{value.__name__}"
    is_plain = kind in (tuple, list, dict, set, frozenset, object, collections.OrderedDict, collections.deque)
    return kind.__name__ if is_plain else "instance"


def _identity(value: Any) -> int:
    """A module with kernels counts as the one whose attributes it shares."""
    if issubclass(type(value), torch.nn.Module):
        return id(object.__getattribute__(value, "__dict__"))
    return id(next(iter(_own_bases(value)), value) if issubclass(type(value), type) else value)


def _in_order(container: Any) -> list[Any]:
    """Or its elements, if it is no dict."""
    return sorted(container, key=_signature) if isinstance(container, set | frozenset) else list(container)


def _only_asks_for_gradients(hook: Any) -> bool:
    """Whether it has the code below, which does nothing when it runs a second time."""

    def example(module: Any, args: Any, output: Any) -> None:
        output.requires_grad_(True)

    def meaning(code: types.CodeType) -> Any:
        return code.co_code, repr(code.co_consts), code.co_names, code.co_argcount, code.co_kwonlyargcount

    return type(hook) is types.FunctionType and meaning(hook.__code__) == meaning(example.__code__)


def _cell_value(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _array_state(array: Any) -> Any:
    return array.shape, array.strides, array.dtype, array.tobytes()


class _Lookups:
    """Finds the parts of objects, and can tell at little cost whether each lookup would still give the same."""

    def __init__(self, root: Any) -> None:
        self.root, self.made = weakref.ref(root), set[Any]()
        self.same: dict[Any, list[list[Any]]] = {}
        self.equal: dict[Any, list[list[Any]]] = {}
        self.iterated: tuple[list[Any], list[Any]] = ([], [])

    def unchanged(self) -> bool:
        containers, elements = self.iterated
        try:
            for function, (expected, *columns) in self.equal.items():
                if list(map(function, *columns)) != expected:
                    return False
            for function, (expected, *columns) in self.same.items():
                if not all(map(operator.is_, map(function, *columns), expected)):
                    return False
            return all(map(operator.is_, itertools.chain.from_iterable(containers), elements))
        except (AttributeError, LookupError, RuntimeError):
            return False

    def look(self, table: dict[Any, list[list[Any]]], function: Any, owner: Any, *key: Any) -> Any:
        value = function(owner, *key)
        if (lookup := (function, id(owner), *key)) not in self.made:
            self.made.add(lookup)
            row = (
                value,
                weakref.proxy(owner) if owner is self.root() and function in (getattr, hasattr) else owner,
                *key,
            )
            for column, each in zip(table.setdefault(function, [[] for _ in row]), row, strict=True):
                column.append(each)
        return value

    def field(self, owner: Any, name: str) -> Any:
        if hasattr(owner, name):
            return self.look(self.same, getattr, owner, name)
        self.look(self.equal, hasattr, owner, name)
        return _ABSENT

    def item(self, holder: Any, key: Any) -> tuple[Any, Any]:
        """The value, and where it lies. A tensor may be replaced by another, and is not kept alive."""
        if type(holder) not in (dict, list, types.MappingProxyType, collections.OrderedDict):  # pass its own methods by
            is_there = self.look(self.equal, dict.__contains__, holder, key)
            return self.look(self.same, dict.__getitem__, holder, key) if is_there else _ABSENT, None
        if type(holder) is not list and key not in holder:
            self.look(self.equal, operator.contains, holder, key)
            return _ABSENT, None
        if issubclass(type(holder[key]), torch.Tensor):
            return holder[key], (holder, key)
        return self.look(self.same, operator.getitem, holder, key), None

    def attribute(self, owner: Any, name: str) -> tuple[Any, Any]:
        own = self.field(owner, "__dict__")
        found = self.item(own, name)
        is_method = type(getattr(type(owner), name, None)) is types.FunctionType  # which hides what is registered
        if found[0] is _ABSENT and issubclass(type(owner), torch.nn.Module) and not is_method:
            holders = [each for each in _REGISTERED if name in own[each]] or _REGISTERED
            found = [self.item(self.item(own, each)[0], name) for each in holders][0]  # noqa: RUF015
        return found

    def elements(self, container: Any) -> list[Any]:
        if type(container) is not tuple and self.look(self.equal, len, container):
            self.iterated[0].append(container)
            self.iterated[1].extend(container)
        return _in_order(container)

    def hooks(self, holder: Any) -> list[tuple[Any, Any]]:
        """Without idle repeats, as of the one that transformers adds each time that checkpointing is turned on."""
        found: list[tuple[Any, Any]] = []
        for hook, place in self.parts(holder, "values", ()):
            if found and _only_asks_for_gradients(hook) and _only_asks_for_gradients(found[-1][0]):
                self.field(hook, "__code__")
            else:
                found.append((hook, place))
        return found

    def parts(self, owner: Any, group: str, names: Any) -> list[tuple[Any, Any]]:
        """Those of a row's group, in order."""
        if group == "attributes":
            return [self.attribute(owner, name) for name in names]
        if group in ("globals", "entries"):
            return [self.item(owner.__globals__ if group == "globals" else owner, name) for name in names]
        if group == "values":
            return [self.item(owner, key) for key in self.elements(owner)]
        if group == "hooks":
            return self.hooks(owner)
        if group == "items" and type(owner) is list:
            return [self.item(owner, at) for at in range(self.look(self.equal, len, owner))]
        if group in ("keys", "items"):
            values = self.elements(owner)
        elif group == "unordered":
            values = sorted(self.elements(owner), key=_signature)
        elif group == "members":  # each definition that `super()` could reach
            bases = _own_bases(self.look(self.same, getattr, owner, "__mro__")[0])
            found = ([self.item(vars(x), name)[0] for x in bases if (x, name) != _PATCHED] for name in names)
            values = [tuple(value for value in each if value is not _ABSENT) for each in found]
        elif group == "cells":
            cells = dict(zip(owner.__code__.co_freevars, owner.__closure__, strict=True))
            values = [self.look(self.same, _cell_value, cells[name]) for name in names]
        elif group == "holds":
            values = [self.look(self.equal, operator.contains, self.field(owner, "__dict__"), name) for name in names]
        elif group == "imports":
            values = [importlib.import_module(name) for name in names]
        elif group == "defaults":
            keywords = self.field(owner, "__kwdefaults__") or {}
            values = [*(self.field(owner, "__defaults__") or ()), *(self.item(keywords, each)[0] for each in keywords)]
        elif group == "context":
            values = [self.look(self.same, contextvars.ContextVar.get, owner, None)]
        else:
            values = [self.field(owner, name) for name in names]
        return [(value, None) for value in values]


class _Table(NamedTuple):
    """All that `forward` read besides its arguments and the values in tensors, when the kernels were made.

    A row has an object's signature and, by group, those of the parts that were read. `@name` stands for another row,
    and all that name a `shared` row are one object. A list stands for a tuple. A function is known by its bytecode,
    or under another `python` by its source. The `roots` are the module, and the classes of its arguments.
    """

    rows: dict[str, Any]
    roots: list[str]
    python: tuple[int, int]


class _Match(_Lookups):
    """Some roots against a table. `mismatch` names the first part that differs."""

    def __init__(self, table: _Table, roots: tuple[Any, ...]) -> None:
        super().__init__(roots[0])
        self.table, self.classes, self.shared = table, roots[1:], dict[str, Any]()
        self.kept: dict[int, Any] = {}
        self.places: list[tuple[Any, Any]] = []
        self.paths: list[str] = []
        self.ties: list[tuple[int, int]] = []
        names = ["model", *(each.__name__ for each in self.classes)]
        self.waiting = collections.deque(zip(names, roots, [None] * len(roots), table.roots, strict=True))
        self.mismatch = ""
        while self.waiting and not self.mismatch:
            path, *task = self.waiting.popleft()
            try:
                self.mismatch = "" if self.fits(path, *task) else path
            except (AttributeError, ImportError, LookupError, TypeError, ValueError):
                self.mismatch = path
        self.waiting.clear()
        self.holders, self.keys = [each[0] for each in self.places], [each[1] for each in self.places]
        self.first = tuple(self.kept[at] for at in sorted(self.kept))
        if len(set(map(id, self.first))) < len(self.first):
            self.mismatch = "two objects that the call writes to or returns, which are now one"

    def has_signature(self, value: Any, expected: str) -> bool:
        if type(value) is types.FunctionType:
            code = self.field(value, "__code__")
            if expected.startswith("function "):
                is_same_python = self.table.python == sys.version_info[:2]
                return (
                    (_bytecode_digest(code) if is_same_python else _source_digest(code))
                    == expected.split()[2 - is_same_python]
                    != "-"
                )
        elif type(value).__name__ == "ndarray":
            self.look(self.equal, _array_state, value)
        return _signature(value) == expected

    def fits(self, path: str, value: Any, place: Any, expected: Any) -> bool:
        if type(expected) is list:
            row: dict[str, Any] = {"is": "tuple", "items": expected}
        else:
            row = self.table.rows[expected[1:]] if expected[:1] == "@" else {"is": expected}
        if not self.has_signature(value, row["is"]):
            return False
        if row["is"] == "tensor":
            if "shared" in row:
                self.ties.append((self.shared.setdefault(expected, len(self.places)), len(self.places)))
            self.places.append(place or ([value], 0))
            self.paths.append(path)
            return True
        if "shared" in row:
            if expected in self.shared:
                return self.shared[expected] == _identity(value)
            if type(value) is object and id(value) in self.shared.values():  # sentinels differ only in identity
                return False
            self.shared[expected] = _identity(value)
        if "kept" in row:
            self.kept[row["kept"]] = None if value is self.root() else value
        for group, wanted in row.items():
            if group in ("is", "shared", "kept"):
                continue
            parts = self.parts(value, group, wanted)
            if type(wanted) is str:  # constants, all in one signature
                if _signature(tuple(each for each, _ in parts)) != wanted:
                    return False
                continue
            named = wanted.items() if type(wanted) is dict else enumerate(wanted)
            for (name, inner), part in zip(named, parts, strict=True):
                step = name if group in ("globals", "cells", "imports") else f"{path}.{name}"
                self.waiting.append((step, *part, inner))
        return True

    def read(self, root: Any) -> tuple[Any, ...] | None:
        tensors = list(map(operator.getitem, self.holders, self.keys))
        if self.mismatch or any(tensors[one] is not tensors[other] for one, other in self.ties):
            return None
        return *(root if each is None else each for each in self.first), *tensors


class _State:
    """Checks a table in full when something that it looked at has changed."""

    def __init__(self, table: _Table, settings: Any = lambda: True) -> None:
        self.table, self.settings = table, settings
        self.mismatch: str | None = None
        """What differed at the latest full check."""
        self.matches: dict[tuple[int, ...], _Match] = {}
        self.traced = types.ModuleType("traced")
        vars(self.traced)["__getattr__"] = torch._disable_dynamo(lambda name: self.read_by_ids(name))
        gc.callbacks.append(self.forget)

    def read(self, *roots: Any) -> tuple[Any, ...] | None:
        """The kept objects and then the tensors; or None if anything differs."""
        if torch.compiler.is_compiling():  # it does not trace a Python module's __getattr__, but guards on the result
            return getattr(self.traced, "of_" + "_".join([str(id(each)) for each in roots]))
        return self.read_now(roots)

    def read_now(self, roots: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if not self.settings():
            self.mismatch = "a setting of PyTorch or of the environment"
            return None
        match = self.matches.get(key := tuple(map(id, roots)))
        try:
            if match and match.unchanged():
                return match.read(roots[0])
        except LookupError:
            pass
        match = self.matches[key] = _Match(self.table, roots)
        self.mismatch = match.mismatch
        match.root = weakref.ref(roots[0], lambda _: self.matches.pop(key, None))
        return match.read(roots[0])

    def read_by_ids(self, name: str) -> tuple[Any, ...] | None:
        if not name.startswith("of_"):
            raise AttributeError(name)
        if match := self.matches.get(key := tuple(map(int, name.split("_")[1:]))):
            return self.read_now((match.root(), *match.classes))
        alive = {id(each): each for each in gc.get_objects() if id(each) in key}
        return self.read_now(tuple(alive[each] for each in key)) if len(alive) == len(key) else None

    def forget(self, phase: str, details: dict[str, int]) -> None:
        """So that a full collection can free a module whose attributes lead back to it."""
        if details["generation"] == 2:
            self.matches.clear()
