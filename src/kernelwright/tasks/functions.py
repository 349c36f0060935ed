"""An author's function in another process, with the Triton kernels, custom ops and extensions that it calls."""

import copyreg
import inspect
import io
import linecache
import marshal
import pickle
import pkgutil
import re
import runpy
import sys
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from importlib import import_module, machinery, util
from pathlib import Path
from types import BuiltinFunctionType, CodeType, MethodType, ModuleType
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch.autograd.function import FunctionMeta

from kernelwright.core.errors import UsageError
from kernelwright.tasks.libraries import library_files
from kernelwright.tasks.pickling import FunctionModule, Pickler, is_users_file, users_code_by_value

_DECORATORS = {"JITFunction": "jit", "InterpretedFunction": "jit", "ConstexprFunction": "constexpr_function"}
_JIT_OPTIONS = ("version", "do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
_OP_HOOKS = ("_init_fn", "_abstract_fn", "_setup_context_fn", "_backward_fn", "_disabled_kernel")
_CANNOT_PICKLE = (pickle.PicklingError, TypeError, ValueError, AttributeError, RuntimeError)
_defined: dict[str, CustomOpDef] = {}
"""In a worker. PyTorch's own table holds them weakly."""
_namespaces: list[object] = []
"""A Library's ops end with its last reference."""


@dataclass(frozen=True)
class Packed:
    data: bytes
    files: frozenset[str]
    """What a confined process must read to unpack it."""


def pack(function: Callable[..., Any], caller: str) -> Packed:
    """`caller` is the file that may have registered the ops which it uses, or empty."""
    with suppress(*_CANNOT_PICKLE):
        return _packed(function, caller, ())
    try:  # a checkout of a library, with a lock or a cache somewhere among its globals
        packages = ((name, getattr(each, "__dict__", {}).get("__path__")) for name, each in list(sys.modules.items()))
        imported = {
            name for name, path in packages if type(path) is list and not any(map(Path(caller).is_relative_to, path))
        }
        return _packed(function, caller, imported)
    except _CANNOT_PICKLE as error:
        cause = f"Cannot copy {getattr(function, '__name__', 'the function')} to a worker process: {error}"
        raise UsageError(cause, "Open files, libraries and the like inside it, not in a global.") from None


def _packed(function: Callable[..., Any], caller: str, imported: Container[str]) -> Packed:
    ops: set[str] = set()
    while True:  # an op's own functions may name further ops
        stream = io.BytesIO()
        pickler = _FunctionPickler(stream, caller)
        with users_code_by_value(imported):
            pickler.dump(([pickler.registration(name) for name in sorted(ops)], function))
        if pickler.ops <= ops:
            return Packed(pickle.dumps((pickler.sources, stream.getvalue())), frozenset(pickler.files))
        ops |= pickler.ops


def unpack(data: bytes) -> torch.nn.Module:
    sources, content = pickle.loads(data)
    for file, lines in sources.items():  # Triton reads its kernels' text, which may be a notebook's cell
        linecache.cache[file] = (0, None, lines, file)
    _, function = pickle.loads(content)
    if isinstance(function, torch.nn.Module):
        return function
    # An op cannot be copied with the module that holds it. A closure need not be.
    return FunctionModule(
        function if inspect.isroutine(function) else lambda *args, **kwargs: function(*args, **kwargs)
    )


class PackedModule(torch.nn.Module):
    """It is unpickled as the module that `unpack` gives."""

    def __init__(self, name: str, packed: Packed) -> None:
        super().__init__()
        self.__name__, self._data = name, packed.data

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return unpack, (self._data,)


@dataclass(frozen=True)
class _Call:
    """It is unpickled as the result of this call."""

    function: Callable[..., Any]
    args: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.args


class _FunctionPickler(Pickler):
    def __init__(self, stream: io.BytesIO, caller: str) -> None:
        super().__init__(stream)
        self._caller = caller
        self.sources: dict[str, list[str]] = {}
        self.files: set[str] = set()
        self.ops: set[str] = set()
        """Those that are named in code, as in `torch.ops.mine.op`."""

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is CodeType:
            self._note_ops(obj)
            return marshal.loads, (marshal.dumps(obj),)  # cloudpickle would drop the name of its file
        if kind is MethodType and obj.__name__ == "apply" and isinstance(obj.__self__, FunctionMeta):
            return getattr, (obj.__self__, "apply")
        if isinstance(obj, CustomOpDef):
            return _reduce_op(obj)
        if isinstance(obj, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            path = str(obj).split(".")
            return _op_at, (path, self.registration("::".join(path[:2])))
        if obj is torch.ops or kind is torch._ops._OpNamespace:
            return _op_at, ([] if obj is torch.ops else [obj.name], None)
        if kind is ModuleType and self._is_own_extension(obj):
            return _load_extension, (obj.__name__, obj.__file__)
        if kind is BuiltinFunctionType and self._is_own_extension(home := sys.modules.get(obj.__module__ or "")):
            return getattr, (home, obj.__name__)
        if kind.__module__.startswith("triton.") and kind.__name__ in _DECORATORS:
            return _by_name(obj, obj.fn) or self._reduce_jit(obj)
        if kind.__module__.startswith("triton.") and kind.__name__ == "Autotuner":
            state = {name: value for name, value in vars(obj).items() if name not in ("do_bench", "nargs")}
            fresh: Any = copyreg.__newobj__, (kind,), state | {"cache": {}}  # type: ignore[attr-defined]
            return _by_name(obj, obj.base_fn) or fresh
        return super().reducer_override(obj)

    def registration(self, name: str) -> object:
        """What registers this op as it is unpickled."""
        if name in OPDEFS or name.startswith("aten::"):
            return OPDEFS.get(name)
        space, libraries = name.partition("::")[0], sorted(torch.ops.loaded_libraries)
        self.files.update(libraries)
        if self._caller:
            self.files |= {self._caller, *library_files([Path(self._caller).read_text()])}
        return _Call(_register, (name, libraries, space * (space in sys.modules), self._caller))

    def _note_ops(self, code: CodeType) -> None:
        if "ops" in (names := set(code.co_names)):
            known = (name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names())
            self.ops |= {name for name in known if names.issuperset(name.split("::")) and not name.startswith("aten::")}
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                self._note_ops(inner)

    def _is_own_extension(self, module: ModuleType | None) -> bool:
        file = getattr(module, "__file__", None) or ""
        if is_own := file.endswith(tuple(machinery.EXTENSION_SUFFIXES)) and is_users_file(file):
            self.files.add(file)
        return is_own

    def _reduce_jit(self, kernel: Any) -> tuple[Any, ...]:
        function, file = kernel.fn, kernel.fn.__code__.co_filename
        self.sources[file] = linecache.getlines(file)
        options = {
            name: value for name, value in getattr(kernel, "kwargs", vars(kernel)).items() if name in _JIT_OPTIONS
        }
        # Triton evaluates the signature again, and the function's code does not name what only that uses.
        named = sorted(set(re.findall(r"\w+", inspect.getsource(function))) & function.__globals__.keys())
        scope = {name: function.__globals__[name] for name in named}
        constants = {name: each for name, each in scope.items() if _may_be_in_signature(each)}
        return _jit, (_DECORATORS[type(kernel).__name__], function, constants, options)


def _may_be_in_signature(value: object) -> bool:
    home = value.__module__ if isinstance(value, type) else type(value).__module__
    return isinstance(value, ModuleType | int | float | str) or home.startswith("triton.language")


def _by_name(obj: object, function: Any) -> tuple[Any, ...] | None:
    """For what a decorator has made of an installed function."""
    home = sys.modules.get(function.__module__)
    if not is_users_file(function.__code__.co_filename) and getattr(home, function.__name__, None) is obj:
        return pkgutil.resolve_name, (f"{function.__module__}:{function.__name__}",)
    return None


def _jit(decorator: str, function: Any, constants: dict[str, Any], options: dict[str, Any]) -> Any:
    import triton
    import triton.language

    function.__globals__.update(constants, _triton_language=triton.language)  # the interpreter looks for it there
    return getattr(triton, decorator)(function, **options)


def _wrapped(function: Any) -> Any:
    """PyTorch keeps an op's functions in closures."""
    function = inspect.unwrap(function)
    is_wrapper = inspect.isfunction(function) and function.__module__.startswith("torch._library")
    return inspect.getclosurevars(function).nonlocals.get("fn", function) if is_wrapper else function


def _reduce_op(op: CustomOpDef) -> tuple[Any, ...]:
    """Its functions are its state, since they may call the op itself."""
    if inspect.isfunction(written := _wrapped(op._init_fn)) and (installed := _by_name(op, written)):
        return installed
    kernels = {device: _wrapped(kernel) for device, kernel in op._backend_fns.items()}
    casts = getattr(op, "_autocast_dtype", None) or {
        device: getattr(op, f"_autocast_{device}_dtype", None) for device in ("cpu", "cuda")
    }
    state = {name: getattr(op, name) for name in _OP_HOOKS}, kernels, casts
    return _define, (op._namespace, op._name, op._schema, [tag.name for tag in op._tags]), state, None, None, _fill


def _define(space: str, name: str, schema: str, tags: list[str]) -> CustomOpDef:
    if (key := f"{space}::{name}") not in _defined:
        _defined[key] = CustomOpDef(space, name, schema, _define, [getattr(torch.Tag, tag) for tag in tags])
    return _defined[key]


def _fill(op: CustomOpDef, state: tuple[dict[str, Any], ...]) -> None:
    hooks, kernels, casts = state
    vars(op).update(hooks)
    for device, kernel in kernels.items():
        op.register_kernel(device, kernel)
    for device, dtype in casts.items():
        if dtype:
            op.register_autocast(device, dtype)


def _exists(name: str) -> bool:
    return bool(torch._C._jit_get_schemas_for_operator(name))


def _register(name: str, libraries: list[str], package: str, caller: str) -> None:
    """An op of `torch.library.define` or of C++ cannot be copied, so what made it is run again."""
    ways = [partial(torch.ops.load_library, library) for library in libraries]
    ways += [partial(import_module, package)] * bool(package)
    ways += [partial(runpy.run_path, caller)] * bool(caller)
    for way in ways:
        if not _exists(name):
            _namespaces.append(way())
    if not _exists(name):
        raise LookupError(f"the op {name} is unknown here. Import its package inside the function, or use custom_op")


def _op_at(path: list[str], registration: object) -> Any:
    return reduce(getattr, path, torch.ops)


def _load_extension(name: str, file: str) -> ModuleType:
    spec = util.spec_from_file_location(name, file)
    assert spec and spec.loader
    spec.loader.exec_module(module := util.module_from_spec(spec))
    return module
