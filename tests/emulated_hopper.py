"""The Hopper back end on a machine with no GPU: its CUDA kernels run on the CPU, built by g++."""

import re
from pathlib import Path

from compiling import GPU, device_for, hopper, moved
from products import unpruned

from kernelwright.compiler.codegen.base import argument_types
from kernelwright.compiler.codegen.cpp import backend as cpp
from kernelwright.compiler.codegen.cpp.expressions import SCALARS, STORED
from kernelwright.compiler.codegen.cuda import backend as cuda
from kernelwright.compiler.codegen.cuda.generator import HEADERS
from kernelwright.compiler.codegen.snippets import cpp_helpers, python_helpers
from kernelwright.compiler.ir.values import SizeArgument
from kernelwright.compiler.target import target_of


def _launcher(function):
    types = [SCALARS[each.dtype] if each.strides is None else f"{STORED[each.dtype]}*" for each in function.buffers]
    names = [each.name if isinstance(each, SizeArgument) else f"a{at}" for at, each in enumerate(function.buffers)]
    parameters = ", ".join(f"{kind} {name}" for kind, name in zip(types, names, strict=True))
    maps = []
    for at, offset, *lists, itemsize in function.tensor_maps:
        form = ", ".join(f"{{{str(list(each))[1:-1]}}}" for each in lists)
        maps.append(f"{{(const char*)a{at} + {itemsize} * ({offset}), {form}, {itemsize}}}")
    call = f"{function.name}({', '.join([*maps, *names])})"
    cluster = re.findall(r"__cluster_dims__\((\d+)", function.source) or [1]
    launch = f"launch({', '.join(map(str, [*function.launch, *cluster]))}, [&] {{ {call}; }})".replace("//", "/")
    return f'extern "C" int run_{function.name}({parameters}) {{ {launch}; return 0; }}'


class EmulatedHopper(cuda.CudaBackend):
    def cuda_section(self, functions):
        kernels = "\n".join(each.source for each in functions)
        machine = Path(__file__).with_suffix(".h").read_text()
        portable = HEADERS.text[HEADERS.text.index("\n/// where\n") :]  # all but hopper.h
        source = "\n".join([machine, cpp_helpers(portable, kernels), kernels])
        lines = [
            python_helpers(cpp.__package__, "runtime.py", "_Library"),
            python_helpers(cuda.__package__, "runtime.py", "_aligned"),
            "_Library.FLAGS = _Library.FLAGS.replace('-O2', '-O1 -fno-strict-aliasing')",
            f"_cuda = _Library({chr(10).join([source, *map(_launcher, functions)])!r})",
            "_cuda.loaded, _TENSOR = _cuda.load(), ctypes.c_void_p",
        ]
        launchers = ((f, f"_cuda.function('run_{f.name}', {', '.join(argument_types(f))})") for f in functions)
        calls = (f"{f.name} = {cuda.with_alignment(f, launcher)}" for f, launcher in launchers)
        return "\n".join([*lines, *calls])


def hopper_backend():
    return cuda.CudaBackend(target_of("cuda:0")) if GPU else EmulatedHopper(hopper(2))


def prepared(family, model, *args):
    model, args = model.to(device_for("triton")).eval(), moved(args, device_for("triton"))
    plan = unpruned(model, args, "triton", hopper_backend()).with_choices(family=family)
    assert set(plan.families.values()) == {family}
    return plan, model, args


def product_of(plan):
    return next((key, kernel) for key, kernel in plan.kernels.items() if kernel.dot)
