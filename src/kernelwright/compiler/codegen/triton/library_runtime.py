"""Building a result's Triton kernels, which is copied into it. The package reads this file and never imports it."""

import contextlib
import hashlib
import json
import threading
import warnings
from pathlib import Path
from typing import Any

import torch
import triton


def _check_cached_files() -> None:
    """Has Triton keep a checksum beside each file that it caches, and build again what no longer matches."""
    from triton.runtime.cache import FileCacheManager

    before: Any = triton.knobs.cache.manager_class or FileCacheManager

    def checksum(path: str) -> str:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()

    def is_intact(path: str) -> bool:
        kept = Path(f"{path}.sha256")
        return not kept.exists() or kept.read_bytes() == checksum(path).encode()

    class CheckedCacheManager(before):
        has_checksums = True

        def put(self, data: Any, filename: str, binary: bool = True) -> Any:
            path = super().put(data, filename, binary)
            super().put(checksum(path), f"{filename}.sha256", False)
            return path

        def get_file(self, filename: str) -> Any:
            return path if (path := super().get_file(filename)) and is_intact(path) else None

        def get_group(self, filename: str) -> Any:
            with contextlib.suppress(AttributeError, KeyError, OSError, TypeError, ValueError):
                listed = json.loads(Path(self.get_file(f"__grp__{filename}")).read_bytes())["child_paths"]
                group = super().get_group(filename)  # which leaves out files that are missing
                return group if group.keys() == listed.keys() and all(map(is_intact, group.values())) else None
            return None

    if not hasattr(before, "has_checksums"):
        triton.knobs.cache.manager_class = CheckedCacheManager


def _add_to_cache(shipped: Path) -> None:
    """Copies the entries of another machine's cache into Triton's. A group lists its files by their paths there."""
    for file in sorted(shipped.glob("*/*.sha256"), key=lambda each: each.name.startswith("__grp__")):
        with contextlib.suppress(OSError):
            cache, name = triton.knobs.cache.manager_class(file.parent.name), file.stem
            is_group = (group := name.removeprefix("__grp__")) != name
            if cache.get_group(group) if is_group else cache.get_file(name):
                continue
            if hashlib.sha256(data := file.with_suffix("").read_bytes()).hexdigest().encode() != file.read_bytes():
                continue
            if not is_group:
                cache.put(data, name)
            elif all((paths := {each: cache.get_file(each) for each in json.loads(data)["child_paths"]}).values()):
                cache.put_group(group, paths)


class _TritonLibrary:
    """Kernels, each with examples of its arguments. All are built for a GPU before any runs on it."""

    def __init__(self, *kernels: tuple[Any, ...], tensor_cores: bool = False) -> None:
        self.kernels, self.tensor_cores = kernels, tensor_cores
        self.lock = threading.Lock()
        self.fits: dict[int, bool] = {}
        self.built = Path(globals().get("__file__", "")).parent / "built"  # ahead of time, beside a saved file

    def ready(self, device: int) -> bool:
        if device not in self.fits:
            with self.lock:
                try:
                    if device not in self.fits:
                        self.load(device)
                        self.fits[device] = True
                except Exception as error:  # Triton's errors have no common class
                    self.fits[device] = False
                    problem = f"Triton could not build the kernels for this GPU: {error}"
                    warnings.warn(f"Running plain PyTorch, as {problem}", stacklevel=2)
        return self.fits[device]

    ready._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def load(self, device: int, each: Any = map) -> None:
        gpu = torch.cuda.get_device_properties(device)
        if self.tensor_cores and (torch.version.hip or gpu.major < 8):
            raise RuntimeError("they need NVIDIA's tensor cores, from Ampere on")
        if (together := max(launch.together for launch, *_ in self.kernels)) > gpu.multi_processor_count:
            raise RuntimeError(f"they need {together} multiprocessors, and it has {gpu.multi_processor_count}")

        def build(kernel: tuple[Any, ...]) -> None:
            launch, *examples = kernel
            if describe := getattr(launch, "describe", None):
                examples += describe([torch.empty(0, dtype=x) if isinstance(x, torch.dtype) else x for x in examples])
            with torch.cuda.device(device):
                launch.build(*examples)

        _check_cached_files()
        if self.built.is_absolute():
            _add_to_cache(self.built / "triton")
        list(each(build, self.kernels))
