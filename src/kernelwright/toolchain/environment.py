"""The environment of a worker: which variables are settings, safe to show to code that we do not trust."""

import re
from collections.abc import Mapping

_READ_AT_IMPORT = re.compile(
    r"(OMP|GOMP|KMP|MKL|OPENBLAS|DNNL|ONEDNN|ATEN|MALLOC|LD|GLIBC|TORCH|PYTORCH|TORCHDYNAMO)_\w+"
    r"|PYTHON\w+|TRITON_INTERPRET|TORCHINDUCTOR_(?!CACHE_DIR)\w+"
)
_READ_LATER = re.compile(
    r"(CUDA|CUBLAS|CUBLASLT|CUDNN|NVIDIA|HIP|ROCM|ROCR|HSA|TRITON|TORCHINDUCTOR|LC|OCL|POCL|JAX|XLA)_\w+"
    r"|SYCL_CXX|LP_NUM_THREADS|WGPUPY_WGPU_ADAPTER_NAME"
    r"|PATH|HOME|USER|LOGNAME|LANG|TZ|TMPDIR|CC|CXX|C(XX)?FLAGS|LDFLAGS|CPATH|(C|CPLUS)_INCLUDE_PATH|LIBRARY_PATH"
    r"|VIRTUAL_ENV|CONDA_PREFIX|XDG_CACHE_HOME|KERNELWRIGHT_CACHE|MAX_JOBS"
)
_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|_URL")


def read_at_import(environment: Mapping[str, str]) -> dict[str, str]:
    """The settings that a process cannot take up once it has imported torch."""
    return {name: value for name, value in without_secrets(environment).items() if _READ_AT_IMPORT.fullmatch(name)}


def without_secrets(environment: Mapping[str, str]) -> dict[str, str]:
    """Only known settings of compilers, drivers and libraries: anything else might be a secret."""
    return {
        name: value
        for name, value in environment.items()
        if (_READ_AT_IMPORT.fullmatch(name) or _READ_LATER.fullmatch(name)) and not _SECRET.search(name)
    }


def with_native_allocator(environment: Mapping[str, str]) -> dict[str, str]:
    """The referee fills the free blocks of PyTorch's caching allocator, and no other allocator lists them."""
    settings = {name: value for name, value in environment.items() if name != "PYTORCH_NO_CUDA_MEMORY_CACHING"}
    for name in settings.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}:
        settings[name] = re.sub(r"backend\s*:\s*cudaMallocAsync", "backend:native", settings[name])
    return settings
