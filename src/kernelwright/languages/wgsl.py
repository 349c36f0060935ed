"""WGSL for WebGPU, through wgpu, on tensors in host memory."""

from kernelwright.core.errors import UsageError
from kernelwright.languages.loaders.wgsl import _wgpu_device, load_wgsl
from kernelwright.languages.reading import first_build_error, loader, strings_passed

DEVICES = ("cpu",)
PATTERN = r"\bload_wgsl\(|@compute\b"
HELPER = loader("signatures", "wgsl")

NOTES = """\
`load_wgsl(source)` is already defined. It builds WGSL and gives an object with each `@compute` function as a method:
`kernels.name(workgroups, *args)`. `workgroups` is a number or a tuple, each at most 65535. `args` has a value for each
binding in the source, in order, and all are in `@group(0)`: a tensor for a `var<storage>`, and for a `var<uniform>` a
Python number, or a tuple for a struct of scalars. A whole `const` is an attribute too, so it can be tuned in one place.
- Allocate outputs in Python. Strides are not passed for you. Give each kernel with other bindings its own `load_wgsl`.
- Each launch copies its tensors to the device, and the `read_write` ones back, so use few launches.
- There are no 64-bit types. Read other dtypes as `array<u32>`. For float16, begin with `enable f16;`.
- A compiler may assume that there is no NaN or infinity, so test for them on the bits, with `bitcast<u32>`.
- To run in any browser, keep to 256 invocations and 16 KB of `var<workgroup>`, and to 8 storage bindings.
"""

EXAMPLE = '''\
import torch

kernels = load_wgsl("""
const GROUP: u32 = 64;  // tune: 64, 128, 256
@group(0) @binding(0) var<storage, read> a: array<f32>;
@group(0) @binding(1) var<storage, read> b: array<f32>;
@group(0) @binding(2) var<storage, read_write> out: array<f32>;
@group(0) @binding(3) var<uniform> scale: f32;

@compute @workgroup_size(GROUP)
fn fused(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    for (var i = id.x; i < arrayLength(&out); i += GROUP * groups.x) {
        out[i] = a[i] + scale * b[i];
    }
}
""")


class ModelNew(Model):
    def forward(self, a, b):
        out = torch.empty_like(a)
        kernels.fused(min(-(-a.numel() // kernels.GROUP), 1024), a, b, out, 2.0)
        return out
'''


def toolchain() -> str:
    try:
        import wgpu
    except ImportError:
        raise UsageError("WGSL candidates need wgpu", "Install the `wgsl` extra.") from None
    try:
        adapter = _wgpu_device().adapter.info
    except RuntimeError:
        raise UsageError("No Vulkan driver was found", "Install one, such as Mesa's (mesa-vulkan-drivers).") from None
    return f"wgpu {wgpu.__version__}, on {adapter['device']} through {adapter['backend_type']}"


def check(source: str) -> str | None:
    return first_build_error(strings_passed(source, "load_wgsl"), load_wgsl)
