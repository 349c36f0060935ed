"""The body of our own route, `/verdict`."""

import json
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from kernelwright.core.policy import DType, Policy, dtype_name
from kernelwright.service.submission import Submission

MAX_TIMEOUT_S = 3600
MAX_SIZES_CHARS = 10_000


def _encodable(text: str) -> str:
    """JSON can spell half of a surrogate pair, and nothing else can store one."""
    try:
        text.encode()
    except UnicodeError:
        raise ValueError("it holds half of a surrogate pair, which is not text") from None
    return text


def _small(sizes: dict[str, Any]) -> dict[str, Any]:
    text = _encodable(json.dumps(sizes, ensure_ascii=False, allow_nan=False))
    if len(text) > MAX_SIZES_CHARS or text.count("[") + text.count("{") > 100:
        raise ValueError(f"it is over the limit of {MAX_SIZES_CHARS:,} characters and 100 lists")
    return sizes


Text = Annotated[str, AfterValidator(_encodable)]
Name = Annotated[str, Field(min_length=1, max_length=100)]
_USUAL, _ANY_SPELLING = Policy(), BeforeValidator(dtype_name)


class Options(BaseModel):
    """The options of `verify`."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    dtype: Annotated[DType, _ANY_SPELLING] | None = None
    allow_tf32: bool = False
    train: bool = False
    backward: bool = False
    autocast: Annotated[Literal["float16", "bfloat16"], _ANY_SPELLING] | None = None
    lazy_logits: bool = False
    dynamic: Annotated[tuple[Annotated[Name, AfterValidator(_encodable)], ...], Field(max_length=32)] = ()
    require_kernel: bool = False
    timing: bool = True
    baselines: Annotated[tuple[Literal["eager", "compile", "max-autotune"], ...], Field(max_length=3)] = (
        "eager",
        "compile",
    )
    timeout_s: Annotated[float, Field(gt=0, le=MAX_TIMEOUT_S)] = _USUAL.timeout_s
    seed: Annotated[int, Field(ge=0, lt=2**64)] | None = None
    memory_limit_gb: Annotated[float, Field(gt=0, le=2**20)] | None = None
    idle_gap_ms: Annotated[float, Field(ge=0, le=1000)] = 0.0
    sanitize: bool = False
    rules: Literal["kernelwright", "kernelbench"] = "kernelwright"


class VerdictRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    task: Text = Field(description="The source of a task: `Model` and `get_inputs()`.")
    candidate: Text = Field(description="The source of a candidate: `ModelNew`.")
    id: Name | None = Field(None, description="Lets a client retry, follow and cancel the job.")
    sizes: Annotated[dict[str, Any], AfterValidator(_small)] = Field({}, description="As `--set`.")
    device: Name | None = Field(None, description="A kind of device. The default is the server's.")
    options: Options = Options()

    def submission(self) -> Submission:
        policy = Policy(**dict(self.options))
        return Submission(task=self.task, candidate=self.candidate, policy=policy, sizes=self.sizes, kind=self.device)
