"""C++ with OpenMP, for CPUs."""

import re
import shlex
import subprocess
import tempfile

from kernelwright.languages.loaders.cpp import _compile_cpp
from kernelwright.languages.reading import first_build_error, loader, strings_passed
from kernelwright.toolchain.cxx import find_compiler

DEVICES = ("cpu",)
PATTERN = (
    r'\A(?![\s\S]*(?:__global__|__kernel\b|\bsycl::|\bload_sycl\())[\s\S]*(?:\bload_cpp\(|extern "C"|\bcpp_sources\b)'
)
HELPER = loader("signatures", "cpp")

NOTES = """\
`load_cpp(source)` is already defined. It builds C++20 with -O3 -march=native -fopenmp and gives an object with each
`extern "C" void` function as a method. Pass a tensor for a pointer and a Python number for a number.
- There are no torch headers. Allocate outputs in Python. Strides are not passed for you.
- Use `#pragma omp parallel for` on the outer loop, unless the work takes only microseconds.
- Sums and calls to exp, log or tanh do not vectorise by themselves. Use `#pragma omp simd reduction`, immintrin.h or
  GCC vector types, and polynomials that are accurate to the dtype.
- Keep a row or tile in cache between passes, and block matmuls for registers. PyTorch's large matmuls are hard to beat.
"""

EXAMPLE = '''\
import torch

kernels = load_cpp("""
extern "C" void fused(const float* a, const float* b, float* out, long n) {
    #pragma omp parallel for simd
    for (long i = 0; i < n; i++) out[i] = a[i] + 2 * b[i];
}
""")


class ModelNew(Model):
    def forward(self, a, b):
        out = torch.empty_like(a)
        kernels.fused(a, b, out, a.numel())
        return out
'''


def toolchain() -> str:
    command = [*shlex.split(find_compiler()), "--version"]
    return subprocess.run(command, capture_output=True, text=True, errors="replace").stdout.partition("\n")[0]


def check(source: str) -> str | None:
    """`_Library` is in the compiler's own files, which run PyTorch and say little when an edit does not build."""
    texts = strings_passed(source, "load_cpp", "_Library")
    return first_build_error(texts, lambda text: _compile_cpp(text, "-fsyntax-only"))


def remarks(source: str) -> str:
    """Which loops GCC vectorised, since a CPU's profile cannot see into a kernel. Other compilers give nothing."""
    loops = []
    for text in strings_passed(source, "load_cpp"):
        with tempfile.NamedTemporaryFile("r", errors="replace") as log:
            try:
                _compile_cpp(text, "-S", "-o", f"{log.name}.s", f"-fopt-info-vec-optimized={log.name}")
            except RuntimeError:
                return ""
            places = set(re.findall(r"(?m)^<stdin>:(\d+):.*loop vectorized", log.read()))
        found = [f"\n- {line.strip()}" for at, line in enumerate(text.split("\n"), 1) if str(at) in places]
        loops.append("GCC vectorised " + (f"only the loops at:{''.join(found)}" if found else "no loop by itself."))
    return "\n".join(loops)
