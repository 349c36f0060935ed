"""SYCL, through DPC++, on its CPU device."""

import subprocess

from kernelwright.core.errors import UsageError
from kernelwright.languages.loaders.sycl import _compile_sycl, _sycl_compiler, load_sycl
from kernelwright.languages.reading import first_build_error, loader, strings_passed

DEVICES = ("cpu",)
PATTERN = r"\bload_sycl\(|\bsycl::"
HELPER = loader("signatures", "sycl")

NOTES = """\
`load_sycl(source)` is already defined. It builds SYCL 2020 with DPC++ and gives an object with each `extern "C" void`
function as a method. Pass a tensor for a pointer and a Python number for a number.
- sycl/sycl.hpp is included, and `queue()` gives an in-order queue on the CPU. Each call waits for it at the end.
- Kernels use the tensors' pointers directly, with no buffers. Allocate outputs in Python. Strides are not passed.
- Work-items are vectorised along the last dimension of a range. A work-group's barriers are costly on a CPU.
- Submit few kernels. A build takes several seconds, so put them all in one source.
"""

EXAMPLE = '''\
import torch

kernels = load_sycl("""
extern "C" void fused(const float* a, const float* b, float* out, long n) {
    queue().parallel_for(sycl::range<1>(n), [=](sycl::id<1> i) { out[i] = a[i] + 2 * b[i]; });
}
""")


class ModelNew(Model):
    def forward(self, a, b):
        out = torch.empty_like(a)
        kernels.fused(a, b, out, a.numel())
        return out
'''


def toolchain() -> str:
    remedy = "Install conda-forge's dpcpp_impl_linux-64, and put its icpx on PATH or name that in SYCL_CXX."
    try:
        compiler = _sycl_compiler()
    except RuntimeError:
        raise UsageError("SYCL candidates need DPC++", remedy) from None
    try:
        load_sycl('extern "C" void start() {}').start()  # type: ignore[operator]
    except (OSError, RuntimeError) as error:
        remedy = "It needs intel-opencl-rt, and a TBB that loads with this Python's libstdc++: on Debian 12, 2022.1."
        raise UsageError(f"DPC++ cannot run a kernel on the CPU: {str(error)[:300]}", remedy) from None
    version = subprocess.run([compiler, "--version"], capture_output=True, text=True, errors="replace").stdout
    return version.partition("\n")[0] + ", on the CPU"


def check(source: str) -> str | None:
    return first_build_error(strings_passed(source, "load_sycl"), lambda text: _compile_sycl(text, "-fsyntax-only"))
