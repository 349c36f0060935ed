"""A live module or function, with example inputs, as a task that another process can load."""

import atexit
import fcntl
import filecmp
import gc
import hashlib
import inspect
import os
import pickle
import re
import secrets
import sys
import sysconfig
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import cloudpickle
import torch
from torch.nn.utils import parametrize
from torch.utils.serialization import config as serialization

from kernelwright.core.errors import TaskError, UsageError
from kernelwright.core.files import cache_folder
from kernelwright.core.task import Task
from kernelwright.tasks import library_state
from kernelwright.tasks.copying import deep_copy
from kernelwright.tasks.large_parameters import has_no_views, large_parameters

Content = tuple[torch.nn.Module, tuple[Any, ...], dict[str, Any]]
FORMAT = 1
KEPT_PER_PROCESS = 16
HASHED_BYTES = 4 << 20

_INSTALLED = (sysconfig.get_path("stdlib"), f"{Path(__file__).parents[1]}/", f"{Path(torch.__file__).parent}/")
_lock = threading.Lock()
_in_use: deque[IO[bytes]] = deque()
"""Open files that hold a shared lock, which tells every process's sweep to leave them."""


class FunctionModule(torch.nn.Module):
    """A function as a module. The weights of a module's bound method stay visible."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        if isinstance(owner := getattr(function, "__self__", None), torch.nn.Module):
            self.owner, self.training = owner, owner.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.jit.ScriptModule):
            raise UsageError("A TorchScript module cannot be optimised", "Pass the module that it was made from.")
        if isinstance(obj, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())):
            remedy = "Optimise and save each unit before fully_shard, and load it on every rank."
            raise UsageError("A sharded module cannot be optimised", remedy)
        if isinstance(obj, torch.nn.Module) and parametrize.is_parametrized(obj):
            # Its class is made at run time, so PyTorch refuses to pickle it. Here such a class goes by value.
            plain: Any = parametrize.type_before_parametrizations(obj)
            return object.__new__, (type(obj),), plain.__getstate__(obj)
        reduced = library_state.by_name(obj) or super().reducer_override(obj)
        if isinstance(obj, type) and isinstance(reduced, tuple):
            # cloudpickle tags each class with a random id. Without it, equal content gives equal bytes,
            # and loading never writes to the user's own class.
            args = tuple(
                None if isinstance(arg, str) and re.fullmatch("[0-9a-f]{32}", arg) else arg for arg in reduced[1]
            )
            return (reduced[0], args, *reduced[2:])
        return reduced


def pickle_task(target: Callable[..., Any], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None) -> Task:
    """Snapshot `target` and its example inputs. Neither is changed."""
    if isinstance(target, type) or not callable(target):
        given = f"the class {target.__name__}" if isinstance(target, type) else f"a {type(target).__name__}"
        raise UsageError(
            f"Expected a module or a function, not {given}", "Pass an instance of nn.Module or a function."
        )
    name = getattr(target, "__name__", type(target).__name__).strip("<>")
    module = target if isinstance(target, torch.nn.Module) else FunctionModule(target)
    content = (module, tuple(args), dict(kwargs or {}), library_state.registered(module))
    with _lock:
        folder = cache_folder("pickles")
        temporary = folder / f"{secrets.token_hex(8)}.tmp"
        stream = open(temporary, "w+b")  # noqa: SIM115 - stays open to hold its lock
        try:
            fcntl.flock(stream, fcntl.LOCK_SH)
            _write(content, stream, name)
            path = folder / f"{_digest(stream)[:24]}.pt"
            _publish(temporary, path)
        finally:
            stream.close()
            temporary.unlink(missing_ok=True)
        _sweep(folder, keep=KEPT_PER_PROCESS)
    return Task(name=name, pickle_path=str(path))


def _digest(stream: IO[bytes]) -> str:
    def of_part(start: int) -> bytes:
        return hashlib.sha256(os.pread(stream.fileno(), HASHED_BYTES, start)).digest()

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        parts = pool.map(of_part, range(0, os.fstat(stream.fileno()).st_size, HASHED_BYTES))
        return hashlib.sha256(b"".join(parts)).hexdigest()


def _write(content: object, stream: IO[bytes], name: str) -> None:
    pickler = types.ModuleType("pickler")
    vars(pickler)["Pickler"] = Pickler

    def save() -> None:
        stream.seek(0)
        stream.truncate()
        with serialization.patch({"save.compute_crc32": False}):  # type: ignore[attr-defined]  # loading ignores it
            torch.save((FORMAT, content), stream, pickle_module=pickler, pickle_protocol=pickle.HIGHEST_PROTOCOL)
        stream.flush()

    try:
        try:
            with users_code_by_value():
                save()
        except Exception:  # some global of theirs cannot be pickled: workers will import their code instead
            save()
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"Cannot save {name}: {error}", "Set KERNELWRIGHT_CACHE to a folder with space.") from None
    except Exception as error:
        raise TaskError(
            f"Cannot copy {name} and its inputs to a worker process: {error}",
            "Remove open files, locks and the like from it, or write it as a task file.",
        ) from None


def is_users_file(file: str) -> bool:
    return not file.startswith(_INSTALLED) and "-packages/" not in file


@contextmanager
def users_code_by_value(imported: Container[str] = ()) -> Iterator[None]:
    """Code that is not installed goes into the pickle: a worker may be unable to import it, and it may change.

    The `imported` packages are left for the worker to import.
    """
    registered = cloudpickle.list_registry_pickle_by_value()
    ours = []
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if type(module) is types.ModuleType else None
        if not isinstance(file, str) or not file.endswith(".py") or name != module.__name__ or name in registered:
            continue
        if is_users_file(file) and not name.startswith("torch.") and name.partition(".")[0] not in imported:
            ours.append(module)
    for module in ours:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in ours:
            cloudpickle.unregister_pickle_by_value(module)


def _publish(temporary: Path, path: Path) -> None:
    """Give the file its name and lock it. An equal file that another process uses is shared, not replaced."""
    while True:
        with suppress(FileExistsError):
            path.hardlink_to(temporary)
        with suppress(FileNotFoundError):
            held = open(path, "rb")  # noqa: SIM115
            fcntl.flock(held, fcntl.LOCK_SH)
            with suppress(FileNotFoundError):
                if not path.samefile(temporary) and not filecmp.cmp(path, temporary, shallow=False):
                    path.unlink()  # damaged since a killed process left it
            if path.exists():
                _in_use.append(held)
                return
            held.close()


def _sweep(folder: Path, keep: int) -> None:
    """Delete the pickles that no running process holds."""
    while len(_in_use) > keep:
        _in_use.popleft().close()
    for path in folder.glob("*"):
        with suppress(OSError), open(path, "rb") as stream:
            if path.suffix == ".pt" or path.stat().st_size:  # an empty one may be about to be locked
                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()


@atexit.register
def _sweep_at_exit() -> None:
    if _in_use:
        _sweep(cache_folder("pickles"), keep=0)


def unpickle(path: str, device: str, again: bool = False) -> Content:
    """The module, args and kwargs. What was on any GPU comes back on `device`.

    With `again`, libraries keep the classes that an earlier call registered with them.
    """
    return _load(path, {f"cuda:{index}": device for index in range(64)}, again)


def unpickle_sparingly(path: str, device: str) -> tuple[Content, set[str]]:
    """As `unpickle`, for a module that is only copied: large parameters stay mapped on the host. Also their names."""
    if device == "cpu":
        return unpickle(path, device), set()
    addresses: list[int] = []

    def note(storage: torch.UntypedStorage, _: str) -> torch.UntypedStorage:
        addresses.append(storage.data_ptr())
        return storage

    def place(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage:
        stays = next(is_large) or not location.startswith("cuda")  # storages come in the same order again
        return storage if stays else torch.serialization.default_restore_location(storage, device)

    try:
        names = _unused_by_copies(lambda: _load(path, note, again=True)[0])
        is_large = (each in names for each in addresses)
        return _load(path, place), set(names.values())
    except Exception:  # it may refuse to be loaded on the host, or twice
        return unpickle(path, device), set()


def _unused_by_copies(load: Callable[[], torch.nn.Module]) -> dict[int, str]:
    """The large parameters, by address, but for those that a deep copy still reaches, as through a closure."""
    module = load()
    large = {name: each for name, each in large_parameters(module).items() if has_no_views(each)}
    watched = {each.data_ptr(): (name, weakref.ref(each)) for name, each in large.items()}
    copy = deep_copy(module, {id(each): torch.nn.Parameter() for each in large.values()}) if large else None
    del module, large
    if copy is not None:
        gc.collect()
    return {address: name for address, (name, original) in watched.items() if original() is None}


def _load(path: str, locations: Any, again: bool = False) -> Content:
    if not Path(path).is_file():
        raise TaskError(f"The pickled task {path} is gone", "Pass the module and its inputs again.")
    version, content = torch.load(path, map_location=locations, weights_only=False, mmap=True)
    if version != FORMAT:
        raise TaskError(f"{path} has format {version}; this release reads {FORMAT}", "Pass the module again.")
    if not again:
        library_state.register(content[3])
    return content[:3]


def parameter_names(module: torch.nn.Module) -> list[str]:
    """Of the positional parameters of its `forward`, or of the function that it stands for."""
    try:
        is_function = type(module).__name__ == FunctionModule.__name__
        parameters = inspect.signature(
            vars(module).get("function", module) if is_function else module.forward
        ).parameters
    except (TypeError, ValueError):
        return []
    return [
        name for name, each in parameters.items() if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]
