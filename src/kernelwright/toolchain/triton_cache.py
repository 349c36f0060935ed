"""Lets a confined process use the kernels in the user's Triton cache, which it cannot write to."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import triton
import triton.compiler.code_generator
from triton.runtime import build, cache

# A fork server that imports this module spares each worker the import above, a hash of Triton's library and a process.
cache.triton_key()
getattr(build, "platform_key", str)()


def _is_intact(path: str) -> bool:
    """Our results keep a checksum beside each file that they have Triton cache."""
    kept = Path(f"{path}.sha256")
    with suppress(OSError):
        checksum = hashlib.sha256(Path(path).read_bytes()).hexdigest()
        return not kept.exists() or kept.read_bytes() == checksum.encode()
    return False


def read_through(shared_folder: str) -> None:
    """Look in `shared_folder` for whatever this process's own cache, and any folder given before, lacks."""
    before: Any = triton.knobs.cache.manager_class or cache.FileCacheManager

    def shared(key: str, filename: str) -> str | None:
        path = os.path.join(shared_folder, key, filename)
        return path if _is_intact(path) else None

    class ReadThroughCacheManager(before):
        def get_file(self, filename: str) -> str | None:
            return super().get_file(filename) or shared(self.key, filename)

        def get_group(self, filename: str) -> dict[str, str] | None:
            if (group := super().get_group(filename)) or not (index := shared(self.key, f"__grp__{filename}")):
                return group
            with suppress(AttributeError, ValueError):
                paths = json.loads(Path(index).read_bytes()).get("child_paths")
                return paths if paths and all(map(_is_intact, paths.values())) else None
            return None

    triton.knobs.cache.manager_class = ReadThroughCacheManager
