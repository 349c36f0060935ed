"""The loader of SYCL candidates."""

from kernelwright.languages.loaders.signatures import _converter, _Kernels

_SYCL_HEAD = """#include <sycl/sycl.hpp>
#include <stdint.h>
static sycl::queue& queue() {
    auto rethrow = [](sycl::exception_list errors) { for (auto each : errors) std::rethrow_exception(each); };
    static auto* made = new sycl::queue(sycl::cpu_selector_v, rethrow, sycl::property::queue::in_order());
    if (!made->get_device().has(sycl::aspect::usm_system_allocations))
        throw std::runtime_error("the device cannot read a tensor where it lies");
    return *made;
}
// Waits for the function's kernels, and gives the text of an exception, which could not pass through ctypes.
template <class... Types> static const char* _run(void (*function)(Types...), void** args) {
    static thread_local std::string problem;
    try {
        std::apply(function, std::tuple<Types...>{*static_cast<Types*>(*args++)...});
        queue().wait_and_throw();
        return nullptr;
    } catch (const std::exception& error) {
        return (problem = error.what()).c_str();
    }
}
#line 1
"""


def _sycl_compiler() -> str:
    import os
    import shutil

    if not (found := shutil.which(os.environ.get("SYCL_CXX") or "icpx")):
        raise RuntimeError("DPC++ was not found: put icpx on PATH, or name it in SYCL_CXX")
    return os.path.realpath(found)


def _compile_sycl(source: str, *options: str) -> None:
    """DPC++ would otherwise take it that there is no NaN."""
    import os
    import re
    import subprocess
    import tempfile

    compiler, code = _sycl_compiler(), re.sub(r"(?s)//[^\n]*|/\*.*?\*/", " ", source)
    entry = '\nextern "C" const char* _run_{0}(void** args) {{ return _run({0}, args); }}'
    entries = map(entry.format, dict.fromkeys(re.findall(r'extern\s+"C"\s+void\s+(\w+)', code)))
    flags = f"-fsycl -std=c++20 -O3 -fp-model=precise -fPIC -w -Wl,-rpath,{os.path.dirname(compiler)}/../lib"
    with tempfile.TemporaryDirectory() as folder:
        with open(f"{folder}/kernels.cpp", "w", encoding="utf-8") as file:
            file.write(_SYCL_HEAD + source + "".join(entries))
        command = [compiler, *flags.split(" ", 6), "kernels.cpp", *options]
        result = subprocess.run(command, cwd=folder, capture_output=True, check=False)
    if result.returncode:
        raise RuntimeError("\n".join(["DPC++ failed:", *result.stderr.decode(errors="replace").splitlines()[:40]]))


def load_sycl(source: str) -> _Kernels:
    """`load_sycl(source).name(*args)` calls its `extern "C" void name(...)`, and waits for what that submitted."""
    import ctypes
    import tempfile

    with tempfile.TemporaryDirectory() as folder:
        _compile_sycl(source, "-shared", "-o", f"{folder}/kernels.so")
        library = ctypes.CDLL(f"{folder}/kernels.so")

    def make(name: str) -> object:
        convert = _converter(source, name, on_gpu=False)
        if not hasattr(library, f"_run_{name}"):
            raise AttributeError(f'{name} must be declared extern "C" void')
        function = getattr(library, f"_run_{name}")
        function.restype = ctypes.c_char_p

        def launch(*args: object) -> None:
            values = convert(args)
            if problem := function((ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))):
                raise RuntimeError(f"SYCL failed: {problem.decode(errors='replace')}")

        return launch

    return _Kernels(make)
