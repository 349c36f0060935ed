"""What a generator and a back end are."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch

from kernelwright.compiler.codegen.layout import with_constants, wrapped
from kernelwright.compiler.codegen.naming import heading
from kernelwright.compiler.codegen.seeds import kind_of, shipped
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.sizes import size_hint
from kernelwright.compiler.ir.tiling import Payload
from kernelwright.compiler.ir.values import Buffer
from kernelwright.compiler.target import Target
from kernelwright.core.report import Resources


class TensorMap(NamedTuple):
    """How TMA reads an argument. Dimensions go from the fastest, and all numbers count elements."""

    argument: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    im2col: tuple[int, ...] = ()
    """The lower corner, the upper one and the step, each for width and height. `box` is then channels and pixels."""
    itemsize: int = 2
    """With 4, the elements are floats, which TMA rounds to TF32. Tensor cores would truncate them."""


@dataclass(frozen=True)
class Function:
    name: str
    source: str
    buffers: tuple[Buffer, ...]
    needs: frozenset[str] = frozenset()
    """What the section must define for it, beyond the names in its source."""
    launch: tuple[int, ...] = ()
    """For CUDA C++: blocks, threads and bytes of shared memory."""
    aligned: tuple[int, ...] = ()
    """For CUDA C++: the arguments that it reads 16 bytes at a time."""
    is_dependent: bool = False
    """For CUDA C++: it waits for the kernel before it by itself, and so may be launched before that ends."""
    tensor_maps: tuple[TensorMap, ...] = ()
    """For CUDA C++: it takes these before its buffers."""
    when: str = ""
    """A condition on the dynamic sizes, if it is called only for some."""


@dataclass(frozen=True)
class Rendered:
    """The functions that do one kernel's work, in the order that they are called."""

    functions: tuple[Function, ...]
    zeroed: tuple[Buffer, ...] = field(default=())
    """Scratch buffers that must start at zero."""
    language: str = ""
    """If it is not the back end's own."""

    @property
    def source(self) -> str:
        return "\n\n".join(function.source for function in self.functions)


class Generator:
    """Writes one family of kernels in one language: a space of schedules, and a printer."""

    def __init__(self, target: Target) -> None:
        self.target = target

    def suits(self, kernel: Kernel) -> bool:
        """If not, the back end's next language gets the kernel."""
        return True

    def seeds(self, kernel: Kernel) -> list[Any]:
        """Schedules that differ in kind. The first is the default."""
        raise NotImplementedError

    def is_valid(self, kernel: Kernel, schedule: Any) -> bool:
        return False

    def neighbours(self, kernel: Kernel, now: Any) -> Iterable[Any]:
        """Schedules one step away. By default, each knob doubled and halved."""
        knobs = dataclasses.asdict(now).items()
        moves = (dataclasses.replace(now, **{knob: new}) for knob, old in knobs for new in (2 * old, old // 2))
        return (each for each in moves if self.is_valid(kernel, each))

    def adapted(self, kernel: Kernel, schedule: Any) -> Any | None:
        """Another kernel's schedule, made to suit this one if it can be."""
        return schedule if self.is_valid(kernel, schedule) else None

    def render(self, kernel: Kernel, schedule: Any, name: str, checks: bool) -> Rendered:
        """Without `checks`, an index that is out of range is clamped and not reported, and no tile is recomputed."""
        raise NotImplementedError


G = TypeVar("G", bound=type[Generator])
_GENERATORS: dict[tuple[type, str], type[Generator]] = {}


def generates(payload: type[Payload | None], language: str) -> Callable[[G], G]:
    """Registers a generator for the kernels whose payload has this very class."""

    def register(generator: G) -> G:
        assert _GENERATORS.setdefault((payload, language), generator) is generator
        return generator

    return register


class Backend:
    """Finds each kernel's generator, and builds and launches what they write."""

    languages: tuple[str, ...]
    """In order of preference. The last can write any generic kernel."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._generators: dict[type[Generator], Generator] = {}

    @property
    def language(self) -> str:
        return self.languages[-1]

    def generator(self, kernel: Kernel) -> Generator:
        for kind in filter(None, (_GENERATORS.get((type(kernel.payload), each)) for each in self.languages)):
            if kind not in self._generators:
                self._generators[kind] = kind(self.target)
            if self._generators[kind].suits(kernel):
                return self._generators[kind]
        raise AssertionError(f"no generator writes {kernel.payload} in {self.languages}")

    def kind_of(self, kernel: Kernel) -> str:
        return kind_of(kernel, self.target)

    def seeds(self, kernel: Kernel) -> list[Any]:
        starts = (generator := self.generator(kernel)).seeds(kernel)
        winner = shipped(kernel, self.target, starts[0])
        return list(dict.fromkeys([(winner and generator.adapted(kernel, winner)) or starts[0], *starts]))

    def neighbours(self, kernel: Kernel, schedule: Any) -> list[Any]:
        return list(self.generator(kernel).neighbours(kernel, schedule))

    def adapted(self, kernel: Kernel, schedule: Any) -> Any | None:
        return self.generator(kernel).adapted(kernel, schedule)

    def render(self, kernel: Kernel, schedule: Any, name: str, checks: bool = True) -> Rendered:
        """With `checks`, it is for a result, and so gets a heading."""
        rendered = self.generator(kernel).render(kernel, schedule, name, checks)
        is_python = (rendered.language or self.language) == "triton"
        texts = [wrapped(with_constants(each.source, is_python), is_python) for each in rendered.functions]
        if checks:
            texts[0] = "".join(f"{'#' if is_python else '//'} {line}\n" for line in heading(kernel)) + texts[0]
        pairs = zip(rendered.functions, texts, strict=True)
        return dataclasses.replace(rendered, functions=tuple(dataclasses.replace(x, source=text) for x, text in pairs))

    def identity(self) -> str:
        """The toolchain and hardware, as far as they change a kernel's speed."""
        raise NotImplementedError

    def section(self, functions: Sequence[Function]) -> str:
        """Python source that makes each function callable by its name, with tensors and numbers."""
        raise NotImplementedError

    def ready_check(self, functions: Sequence[Function], gpu: str) -> str:
        """An expression that says whether they can run, given one for the GPU's index; empty if they always can."""
        raise NotImplementedError

    def build(self, namespace: dict[str, Any], functions: Sequence[Function]) -> None:
        """Compile the functions of a section that has been run, without launching them."""
        raise NotImplementedError

    def resources(self, namespace: dict[str, Any], functions: Sequence[Function]) -> tuple[Resources, ...]:
        """As the driver reports them, once the functions are built for a GPU."""
        return ()


def describe(schedule: Any) -> str:
    """The knobs that are not at their plain values."""
    knobs = ((knob.name, getattr(schedule, knob.name), knob.default) for knob in dataclasses.fields(schedule))
    return " ".join(f"{name}={value}" for name, value, default in knobs if value != default) or "default"


def argument_types(function: Function) -> list[str]:
    """For ctypes, in generated code."""
    numbers = {torch.float64: "ctypes.c_double", torch.int64: "ctypes.c_long", torch.bool: "ctypes.c_bool"}
    numbers[torch.int32] = "ctypes.c_int"
    return [numbers[each.dtype] if each.strides is None else "_TENSOR" for each in function.buffers]


def next_power_of_two(number: int) -> int:
    return 1 << max(size_hint(number) - 1, 0).bit_length()
