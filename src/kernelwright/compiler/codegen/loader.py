"""Running generated text."""

import hashlib
import linecache
import sys
import types
from typing import Any


def run_source(source: str) -> dict[str, Any]:
    """Run generated text as a module that `inspect`, and so Triton, can read."""
    module = types.ModuleType(f"_generated_{hashlib.sha256(source.encode()).hexdigest()[:16]}")
    filename = module.__file__ = f"{module.__name__}.py"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    sys.modules[module.__name__] = module
    exec(compile(source, filename, "exec", dont_inherit=True), vars(module))
    return vars(module)
