"""The loader of WGSL candidates."""

from kernelwright.languages.loaders.signatures import _Kernels

_WGPU: dict = {}


def _wgpu_device():
    """One for the process, with all that its adapter allows."""
    import contextlib

    import wgpu
    from wgpu.backends.wgpu_native.extras import set_instance_extras

    if not _WGPU:
        with contextlib.suppress(RuntimeError):  # the program has started wgpu itself
            set_instance_extras(backends=["Primary"])  # OpenGL would look for a display
        adapter = wgpu.gpu.request_adapter_sync(power_preference="high-performance")
        features = sorted(adapter.features & {"shader-f16", "timestamp-query"})
        _WGPU["device"] = adapter.request_device_sync(required_features=features, required_limits=adapter.limits)
    return _WGPU["device"]


def _wgsl_bindings(code: str) -> list:
    """In order: each one's number, name and kind, and the scalar types in it."""
    import re

    kinds = {"uniform": "uniform", "storage": "read-only-storage", "storage,read": "read-only-storage"}
    bindings = []
    for marks, space, name, held in re.findall(r"((?:@\w+\(\w+\)\s*)+)var\s*<([^>]*)>\s*(\w+)\s*:([^;]*);", code):
        if "@group(0)" not in marks or not (number := re.search(r"@binding\((\d+)u?\)", marks)):
            raise RuntimeError(f"Declare {name} with @group(0), and with a number in its @binding")
        members = re.search(rf"\bstruct\s+{re.escape(held.strip())}\s*\{{([^}}]*)\}}", code)
        types = re.findall(r":\s*([^,]+)", members[1]) if members else [held]
        kind, types = kinds.get("".join(space.split()), "storage"), [each.strip() for each in types]
        if kind == "uniform" and not set(types) <= {"u32", "i32", "f32"}:
            raise RuntimeError(f"The uniform {name} must be a u32, an i32, an f32 or a struct of those")
        bindings.append((int(number[1]), name, kind, types))
    return sorted(bindings)


def _wgsl_bytes(binding: tuple, value: object):
    """A uniform's, or a tensor's own memory from its first element to its last."""
    import ctypes
    import re
    import struct

    import torch

    _, name, kind, types = binding
    if kind == "uniform":
        numbers = value if isinstance(value, tuple | list) else [value]
        if len(numbers) != len(types) or not all(isinstance(each, int | float) for each in numbers):
            raise TypeError(f"{name} needs Python numbers for {', '.join(types)}")
        return struct.pack("".join({"u32": "I", "i32": "i", "f32": "f"}[each] for each in types), *numbers)
    if not isinstance(value, torch.Tensor) or not value.is_cpu or not value.numel():
        raise TypeError(f"{name} needs a CPU tensor that is not empty")
    floats = {r"\bf32\b|\df\b": torch.float32, r"\bf16\b|\dh\b": torch.float16}
    if any(re.search(words, types[-1]) and value.dtype != dtype for words, dtype in floats.items()):
        raise TypeError(f"{name}: {types[-1]} was given a {value.dtype} tensor")
    reach = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
    return (ctypes.c_ubyte * (reach * value.element_size())).from_address(value.data_ptr())


def load_wgsl(source: str) -> _Kernels:
    """`load_wgsl(source).name(workgroups, *args)` copies CPU tensors in, runs a kernel, and copies its results out."""
    import ctypes
    import re

    import wgpu

    device, code = _wgpu_device(), re.sub(r"(?s)//[^\n]*|/\*.*?\*/", " ", source)
    try:
        module = device.create_shader_module(code=source)
    except wgpu.GPUError as error:
        raise RuntimeError(f"WGSL failed:\n{error}") from None
    bindings, stage = _wgsl_bindings(code), wgpu.ShaderStage.COMPUTE
    entries = [{"binding": at, "visibility": stage, "buffer": {"type": kind}} for at, _, kind, _ in bindings]
    layout = device.create_bind_group_layout(entries=entries)

    def make(name: str) -> object:
        if constant := re.search(rf"\bconst\s+{name}\s*(?::\s*\w+\s*)?=\s*(\d+)[ui]?\s*;", code):
            return int(constant[1])
        if not re.search(rf"@compute[^{{;]*\bfn\s+{name}\b", code):
            raise AttributeError(f"the source has no @compute function {name}, and no such whole constant")
        pipeline = device.create_compute_pipeline(
            layout=device.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": module, "entry_point": name},
        )

        def launch(workgroups: int | tuple, *args: object) -> None:
            if len(args) != len(bindings):
                names = ", ".join(each[1] for each in bindings)
                raise TypeError(f"{name} takes the workgroups and then {names}, but was given {len(args)} of those")
            given, buffers = list(map(_wgsl_bytes, bindings, args)), []
            for (_, _, kind, _), data in zip(bindings, given, strict=True):
                usage = wgpu.BufferUsage.UNIFORM if kind == "uniform" else wgpu.BufferUsage.STORAGE
                buffers.append(device.create_buffer_with_data(data=data, usage=usage | wgpu.BufferUsage.COPY_SRC))
            bound = [{"binding": x[0], "resource": {"buffer": y}} for x, y in zip(bindings, buffers, strict=True)]
            encoder = device.create_command_encoder()
            work = encoder.begin_compute_pass()
            work.set_pipeline(pipeline)
            work.set_bind_group(0, device.create_bind_group(layout=layout, entries=bound))
            work.dispatch_workgroups(*((workgroups,) if isinstance(workgroups, int) else workgroups))
            work.end()
            device.queue.submit([encoder.finish()])
            for (_, _, kind, _), data, buffer in zip(bindings, given, buffers, strict=True):
                if kind == "storage":
                    ctypes.memmove(data, bytes(device.queue.read_buffer(buffer)), len(data))

        return launch

    return _Kernels(make)
