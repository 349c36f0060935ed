"""What the compiler made of a task with a patch."""

from kernelwright.core.report import KernelSummary, LeftOp, PlanSummary


class Compilation(PlanSummary):
    problem: str = ""
    """Why there is no file."""
    is_changed: bool = False
    """The patch does more than ask to be shown something."""
    shown: str = ""
    kernels: tuple[KernelSummary, ...] = ()
    left_to_pytorch: tuple[LeftOp, ...] = ()
    rewrites: tuple[str, ...] = ()
    algebraic: bool = False
    source: str = ""
    """The compiler's part of the file, which the patch must follow."""
