"""kernelwright turns a PyTorch module into faster kernels that are proven right."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kernelwright.core.errors import KernelwrightError

if TYPE_CHECKING:
    from kernelwright.api.load import load
    from kernelwright.api.optimize import optimize
    from kernelwright.api.profile import profile
    from kernelwright.api.race import race
    from kernelwright.api.record import record
    from kernelwright.api.regions import regions
    from kernelwright.api.verify import verify

__all__ = ["KernelwrightError", "load", "optimize", "profile", "race", "record", "regions", "verify"]


def __getattr__(name: str) -> Any:
    """Loaded on first use, so that the command line starts quickly."""
    if name == "testing":
        return import_module("kernelwright.testing")
    if name not in __all__:
        raise AttributeError(f"module 'kernelwright' has no attribute {name!r}")
    return getattr(import_module(f"kernelwright.api.{name}"), name)
