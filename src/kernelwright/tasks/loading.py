"""Running a task's or a candidate's code. This belongs in worker processes."""

import gc
import linecache
import os
import random
import sys
import traceback
import types
import weakref
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy
import torch

from kernelwright.core.errors import JudgeError, KernelwrightError, TaskError
from kernelwright.core.pages import drop_unwritten
from kernelwright.core.policy import Policy
from kernelwright.core.shortages import full_disk, is_out_of_memory, tells_of_full_disk
from kernelwright.core.task import Candidate, Task
from kernelwright.tasks.argument_classes import note_classes
from kernelwright.tasks.copying import deep_copy
from kernelwright.tasks.large_parameters import has_no_views, large_parameters, spans_of, without_values
from kernelwright.tasks.module_pool import ModulePool
from kernelwright.tasks.objects import tensors_in
from kernelwright.tasks.pickling import is_users_file, parameter_names, unpickle, unpickle_sparingly
from kernelwright.tasks.placing import cast_type, place
from kernelwright.tasks.reading import CONVENTION
from kernelwright.tasks.siblings import install_modules, privatised

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


def seed_everything(seed: int) -> None:
    torch.default_generator.manual_seed(seed % 2**64)  # torch.manual_seed formats a stack for each absent device
    if torch.backends.cuda.is_built():
        torch.cuda.manual_seed_all(seed % 2**64)
    random.seed(seed)
    numpy.random.seed(seed % 2**32)


def autocast(policy: Policy) -> AbstractContextManager[Any]:
    kind = policy.device.partition(":")[0]
    return torch.autocast(kind, getattr(torch, policy.autocast)) if policy.autocast else nullcontext()


@contextmanager
def task_code(task: Task, doing: str) -> Iterator[None]:
    """Turn whatever the task's code raises into a TaskError that names its line. `doing` is like "get_inputs()"."""
    try:
        yield
    except KernelwrightError:
        raise
    except (Exception, SystemExit) as error:
        message = " ".join(str(error).split())[:600].encode(errors="backslashreplace").decode()
        if tells_of_full_disk(message):
            raise full_disk(message) from error
        if _is_gpu_taken(error):
            cause = f"Other work left the GPU out of memory for {doing}"
            raise JudgeError(cause, "Free it and try again.", short_of_memory=True) from error
        cause = f"{_location(task, error)}: {doing} raised {type(error).__name__}" + (f": {message}" if message else "")
        raise TaskError(cause, _remedy(error), short_of_memory=is_out_of_memory(error)) from error


def _is_gpu_taken(error: BaseException) -> bool:
    """No room for a context or a library's handle, or none for a tensor while others hold much of the memory."""
    if isinstance(error, torch.OutOfMemoryError) and torch.cuda.is_initialized():
        free, total = torch.cuda.mem_get_info()
        return total - free - torch.cuda.memory_reserved() > max(total / 8, 2 << 30)
    return any(sign in str(error) for sign in ("error: out of memory", "_ALLOC_FAILED"))


def _location(task: Task, error: BaseException) -> str:
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}, line {error.lineno}"
    place = task.path or task.name
    for frame, line in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").startswith(("_task_", "_beside_")):
            place = f"{frame.f_globals['__file__']}, line {line}"
        elif task.pickle_path and is_users_file(file := frame.f_code.co_filename):
            place = f"{frame.f_code.co_qualname if file.startswith('<') else file}, line {line}"
    return place


def _remedy(error: BaseException) -> str:
    text = str(error).lower()
    if is_out_of_memory(error) or "size calculation" in text:
        return "There is too little memory for it: choose smaller sizes with --set NAME=VALUE."
    if isinstance(error, PermissionError):
        return "If a candidate's process needs that file, name it with --allow-read."
    if isinstance(error, ModuleNotFoundError):
        return f"Install {error.name}, or put it beside the task."
    if isinstance(error, SystemExit):
        return 'Put script code under `if __name__ == "__main__":`.'
    if "not compiled with cuda" in text or "no nvidia driver" in text:
        return "The task asks for a GPU by name: remove that and choose one with --device."
    if isinstance(error, TypeError) and "__init__()" in text:
        return "get_init_inputs() must return the list of the constructor's arguments."
    if "does not require grad and does not have a grad_fn" in text:
        step = "A training step must be a function or a method that can reach its optimizer"
        return f"{step}. For anything else, leave backward() to the caller and ask for `backward`."
    return "Correct the task so that it runs in plain PyTorch."


class LoadedTask:
    """A task whose code has run, under one policy."""

    def __init__(self, task: Task, policy: Policy) -> None:
        self.task = task
        self.policy = policy
        self.dtype: torch.dtype | None = getattr(torch, policy.dtype) if policy.dtype else None
        self.namespace: dict[str, Any] = {}
        self._pickled = None
        self._lent: Mapping[str, torch.Tensor] = {}
        self._module_pool = ModulePool()
        with task_code(task, "loading the task"):
            if task.pickle_path:
                self._pickled = unpickle_sparingly(task.pickle_path, policy.device)[0]
                note_classes(self._pickled[1:])
                return
            self.namespace = _execute(task, "_task_", {})
        if not callable(self.namespace.get("Model")):
            raise TaskError(f"{task.path or task.name} defines no Model", CONVENTION)
        if not callable(self.namespace.get("get_inputs") or self.namespace.get("get_input_groups")):
            raise TaskError(f"{task.path or task.name} defines no get_inputs()", CONVENTION)

    @property
    def pickled_module(self) -> torch.nn.Module | None:
        """What each reference is copied from. Its large parameters may be on the host."""
        return self._pickled[0] if self._pickled else None

    def lend(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """In every module from now on, the large parameters of these names use this memory."""
        self._lent = tensors

    def init_args(self, seed: int) -> list[Any]:
        """What Model and ModelNew are constructed with. For a pickled task, a copy of the reference."""
        if self._pickled:
            return [self.reference(seed)]
        seed_everything(seed)
        with task_code(self.task, "get_init_inputs()"):
            args = self.namespace.get("get_init_inputs", list)()
            args = [] if args is None else args
            if not isinstance(args, list | tuple):
                raise TaskError(
                    f"get_init_inputs() of {self.task.name} returned a {type(args).__name__}",
                    "Return the list of the constructor's arguments.",
                )
            return place(list(args), self.policy.device, self.dtype)

    def reference(self, seed: int, mapped: bool = False, lent: Mapping[str, torch.Tensor] = {}) -> torch.nn.Module:
        """A new reference module, with the weights that this seed gives.

        With `mapped`, a pickled one's large parameters take no memory until they are used. That is not for timing.
        Those named in `lent` use the memory of these tensors.
        """
        with task_code(self.task, "constructing Model"):
            if self._pickled:
                pickled, copies = self._pickled[0], {}
                given = {**(self._mapped_again() if mapped else {}), **self._lent, **lent}
                for name, each in large_parameters(pickled).items():
                    data = given[name].detach() if name in given else each.detach().to(self.policy.device, copy=True)
                    copies[id(each)] = torch.nn.Parameter(data, each.requires_grad)
                    drop_unwritten(spans_of([] if name in given else [each]))
                return self.prepare(deep_copy(pickled, copies))
            return self.construct(self.namespace["Model"], seed)

    def reference_to_trace(self, seed: int) -> torch.nn.Module:
        """On a GPU, a pickled one's largest parameters all lie in the memory of one, and hold no values."""
        pickled = large_parameters(self._pickled[0]) if self._pickled and self.policy.device != "cpu" else {}
        lent, self._scratch = without_values(pickled, self.policy.device)
        return self.reference(seed, mapped=True, lent=lent)

    def _mapped_again(self) -> dict[str, torch.Tensor]:
        """The large parameters, in a private mapping of their own."""
        if self.policy.device != "cpu" or not self._pickled or not large_parameters(self._pickled[0]):
            return {}
        try:
            twin = unpickle(str(self.task.pickle_path), "cpu", again=True)[0]
        except Exception:  # the file may be gone, or the module may refuse to be loaded twice
            return {}
        copies = {name: each.detach() for name, each in large_parameters(twin).items() if has_no_views(each)}
        is_left = weakref.ref(twin)
        del twin
        if is_left() is not None:
            gc.collect()
        return copies

    def construct(self, model_class: Any, seed: int) -> torch.nn.Module:
        """Build Model or ModelNew as KernelBench does, so that equal seeds give equal weights."""
        if self._lent:  # the pool would copy them
            return self._construct(model_class, seed)
        return self._module_pool.new((model_class, seed), lambda: self._construct(model_class, seed))

    def _construct(self, model_class: Any, seed: int) -> torch.nn.Module:
        args = self.init_args(seed)
        seed_everything(seed)
        module = model_class(*args)
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"{type(module).__name__} is not a subclass of torch.nn.Module")
        return self.prepare(module)

    def prepare(self, module: torch.nn.Module) -> torch.nn.Module:
        """Put a module on the policy's device, in its dtype and mode."""
        module.to(self.policy.device)
        if self.dtype is not None:
            module._apply(lambda tensor: tensor.to(cast_type(tensor, self.dtype)))
        if not self._pickled or module.training != self.policy.train:  # a live module may have some layers frozen
            module.train(self.policy.train)
        return module

    def inputs(self, seed: int) -> Inputs:
        """New args and kwargs for `forward`."""
        with task_code(self.task, "get_inputs()"):
            drawn = deep_copy(self._pickled[1:]) if self._pickled else self._draw(seed)
            return place(drawn, self.policy.device, self.dtype)

    def parameter_names(self) -> list[str]:
        return parameter_names(self._pickled[0] if self._pickled else self.reference(0))

    def untrained(self, module: torch.nn.Module, inputs: Inputs) -> set[int]:
        """The ids of the arguments with no gradient. A live example says so itself, unless nothing would get one."""
        tensors = list(tensors_in(inputs))
        says_so = self._pickled and any(each.requires_grad for each in (*tensors, *module.parameters()))
        return {id(each) for each in tensors if says_so and not each.requires_grad}

    def further_inputs(self, seed: int) -> Iterator[Inputs]:
        """The groups after the first, in a task that has MultiKernelBench's `get_input_groups()`."""
        if "get_input_groups" in self.namespace:
            with task_code(self.task, "get_input_groups()"):
                seed_everything(seed)
                groups = list(self.namespace["get_input_groups"]())
            for group in groups[1:]:
                yield place(tuple(group), self.policy.device, self.dtype), {}

    def _draw(self, seed: int) -> Inputs:
        if self.policy.device != "cpu":
            try:
                with torch.device(self.policy.device):
                    return self._call_get_inputs(seed)
            except torch.OutOfMemoryError:
                raise
            except Exception:  # it uses a CPU generator, NumPy or the like
                pass
        return self._call_get_inputs(seed)

    def _call_get_inputs(self, seed: int) -> Inputs:
        seed_everything(seed)
        get_inputs = self.namespace.get("get_inputs")
        value = get_inputs() if get_inputs else next(iter(self.namespace["get_input_groups"]()))
        if isinstance(value, Mapping):
            return (), dict(value)
        if isinstance(value, torch.Tensor):
            return (value,), {}
        if not isinstance(value, list | tuple | Iterator):
            raise TaskError(
                f"get_inputs() of {self.task.name} returned {type(value).__name__}",
                "Return the list of the arguments of forward.",
            )
        return tuple(value), {}


def load(task: Task, policy: Policy) -> LoadedTask:
    return LoadedTask(task, policy)


def load_candidate(candidate: Candidate, loaded_task: LoadedTask) -> Any:
    """The candidate's ModelNew. It starts with the task's globals. Its exceptions pass through as they are."""
    inherited = {name: value for name, value in loaded_task.namespace.items() if not name.startswith("__")}
    inherited.pop("ModelNew", None)
    namespace = _execute(candidate, "_candidate_", inherited)
    if not callable(namespace.get("ModelNew")):
        raise NameError("the file defines no class named ModelNew")
    return namespace["ModelNew"]


def _execute(file: Task | Candidate, prefix: str, inherited: dict[str, Any]) -> dict[str, Any]:
    """Run the source as a module whose name can shadow nothing."""
    module = types.ModuleType(prefix + file.digest[:12])
    source = file.source
    if file.siblings:
        package, source, siblings = privatised(source, file.siblings)
        install_modules(package, siblings, os.path.dirname(file.path or ""))
    vars(module).update(inherited, __file__=file.path or f"{file.name}.py")
    # inspect, and so triton.jit, must see the text that runs, whatever the file on disk now holds.
    filename, lines = vars(module)["__file__"], [line + "\n" for line in source.split("\n")]
    if filename in linecache.cache and linecache.getlines(filename) != lines:
        filename = os.path.join(os.path.dirname(filename), f"{file.name}{module.__name__}.py")
    linecache.cache[filename] = (len(source), None, lines, filename)
    sys.modules[module.__name__] = module
    seed_everything(0)  # module-level random tensors must be equal in every process
    argv, sys.argv = sys.argv, [filename]
    try:
        exec(compile(source, filename, "exec", dont_inherit=True), vars(module))
    finally:
        sys.argv = argv
    return vars(module)
