"""The terms on which a candidate is judged."""

from typing import Literal, Self

from pydantic import Field

from kernelwright.core.record import Record, digest_of

DType = Literal["float16", "bfloat16", "float32", "float64"]
BASELINES = ("eager", "compile", "max-autotune")
_SHORT_NAMES = {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}


def dtype_name(given: object) -> str:
    """From a torch dtype, or any usual spelling."""
    name = str(given).lower().removeprefix("torch.")
    return _SHORT_NAMES.get(name, name)


class Policy(Record):
    """Device, permitted numerics, checks and baselines. The candidate and its baselines get the same one."""

    device: str = "cpu"
    dtype: DType | None = None
    """Casts floating-point inputs and weights; None leaves them as the task makes them."""
    allow_tf32: bool = False
    train: bool = False
    backward: bool = False
    autocast: Literal["float16", "bfloat16"] | None = None
    """Each call is made under torch.autocast."""
    lazy_logits: bool = False
    """With `backward`, the compiler keeps no logits of a large vocabulary, even if they must then be computed again."""
    dynamic: tuple[str, ...] = ()
    """Sizes that are left to run time: module-level names, or ARGUMENT:DIMENSION[=NAME]."""
    require_kernel: bool = False
    timing: bool = True
    baselines: tuple[str, ...] = ("eager", "compile")
    """From BASELINES. Eager is always timed; on a GPU each is also replayed as a CUDA graph where that may help."""
    timeout_s: float = 120.0
    """For each step of the candidate: its import, a call, a block of timed calls."""
    seed: int | None = None
    """None draws a new seed for each verdict, which records it."""
    memory_limit_gb: float | None = None
    """Host memory for the candidate. None is half of the machine's or container's; of a small one, more."""
    idle_gap_ms: float = 0.0
    """Sleep this long before each timed call, as a server does between requests."""
    sanitize: bool = False
    """Also run the candidate under compute-sanitizer."""
    rules: Literal["kernelwright", "kernelbench"] = "kernelwright"
    """With "kernelbench", that project's protocol runs too, and its result stands beside the verdict."""
    allow_read: tuple[str, ...] = Field(default=(), exclude=True)
    """Files and folders that candidates may read too. Like the next, it is the user's alone: never stored or sent."""
    allow_unconfined: bool | None = Field(default=None, exclude=True)
    """Whether code may run where Landlock is missing. None: only the user's own files and the compiler's."""
    trusted: bool = Field(default=False, exclude=True)
    """The candidate is the compiler's own: it may be wrong, but does not cheat. All sides may then share weights."""

    def for_untrusted_code(self) -> Self:
        """For code from a model or a client."""
        return self.with_(allow_unconfined=bool(self.allow_unconfined), trusted=False)

    @property
    def digest(self) -> str:
        """That of an earlier release, unless a later field is set, so that its runs still resume."""
        own = digest_of(self.model_dump(mode="json", exclude=None if self.lazy_logits else {"lazy_logits"}))
        return digest_of(own, self.allow_read) if self.allow_read else own
