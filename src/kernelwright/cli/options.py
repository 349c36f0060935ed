"""Options that several commands share, and the Policy that they make."""

import functools
import inspect
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kernelwright.core.errors import UsageError

if TYPE_CHECKING:
    from kernelwright.core.policy import Policy

Command = Callable[..., int]
Terms = dict[str, Any]
"""The values of a command's policy options, by the name of their field in Policy."""


def _not_negative(value: float | None) -> float | None:
    if value is not None and not 0 <= value < math.inf:
        raise typer.BadParameter("give a number, 0 or more")
    return value


def _positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter("give a number above 0")
    return value


def option(kind: Any, flag: str, about: str, **settings: Any) -> Any:
    return Annotated[kind, typer.Option(flag, help=about, show_default=False, **settings)]


Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, on standard output.")]
Out = Annotated[str, typer.Option("--out", metavar="DIR", help="The folder to write to.")]
TaskFile = Annotated[str, typer.Argument(metavar="TASK", help="A Python file with Model and get_inputs().")]
Budget = Annotated[
    float | None,
    typer.Option(
        metavar="SECONDS", callback=_not_negative, help="Time to search, for each task. Default: 60, or 600 with --llm."
    ),
]
Language = Annotated[
    str | None, typer.Option(metavar="NAME", help="The kernels' language. Default: triton on a GPU, cpp on a CPU.")
]
Sizes = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="Change a module-level size. May repeat."),
]
Ray = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="Work on this Ray cluster: HOST:PORT or `auto`. --device then names a kind."),
]
Jobs = Annotated[
    int | None,
    typer.Option(
        metavar="N", min=1, max=256, help="Tasks in flight on each device. Default: 1 on a CPU, up to 4 on a GPU."
    ),
]

_POLICY_OPTIONS = {
    "device": option(str | None, "--device", "Default: the GPU, if there is one.", metavar="cpu|cuda[:N]"),
    "dtype": option(str | None, "--dtype", "Cast floats to float16, bfloat16, float32 or float64.", metavar="NAME"),
    "allow_tf32": option(bool, "--allow-tf32", "Let both sides use TF32 in matmuls."),
    "train": option(bool, "--train", "Run in train mode instead of eval mode."),
    "seed": option(int | None, "--seed", "Repeat a verdict. Default: a new seed.", min=0, metavar="N"),
    "baselines": option(
        str | None, "--baselines", "From eager, compile and max-autotune. Default: eager,compile.", metavar="NAMES"
    ),
    "timeout_s": option(
        float | None,
        "--timeout",
        "Limit for each step of the candidate. Default: 120.",
        metavar="SECONDS",
        callback=_positive,
    ),
    "memory_limit_gb": option(
        float | None,
        "--memory-limit",
        "The candidate's host memory. Default: half of what there is.",
        metavar="GB",
        callback=_positive,
    ),
    "allow_read": option(
        list[str] | None, "--allow-read", "Let candidates read this file or folder too. May repeat.", metavar="PATH"
    ),
    "allow_unconfined": option(bool, "--allow-unconfined", "Run a model's or a client's code even without Landlock."),
    "idle_gap_ms": option(
        float | None,
        "--idle-gap",
        "Sleep before each timed call, as a server does.",
        metavar="MS",
        callback=_not_negative,
    ),
    "backward": option(bool, "--backward", "Check and time the gradients too."),
    "lazy_logits": option(bool, "--lazy-logits", "With --backward, compute logits again rather than keep them."),
    "autocast": option(
        str | None, "--autocast", "Call both sides under autocast: float16 or bfloat16.", metavar="NAME"
    ),
    "dynamic": option(
        list[str] | None,
        "--dynamic",
        "Leave a size to run time: a module-level name, or ARGUMENT:DIMENSION. May repeat.",
        metavar="NAME",
    ),
    "require_kernel": option(bool, "--require-kernel", "Reject it unless its own kernels do the work."),
    "rules": option(str | None, "--rules", "`kernelbench` also gives that project's own verdict.", metavar="NAME"),
    "sanitize": option(bool, "--sanitize", "Also run it under compute-sanitizer."),
    "no_timing": option(bool, "--no-timing", "Check correctness only."),
}
RUNNING = ("device", "dtype", "allow_tf32", "train", "seed", "timeout_s", "memory_limit_gb", "allow_read")
RACING = (*RUNNING, "baselines", "idle_gap_ms", "backward", "autocast", "dynamic", "allow_unconfined")
JUDGING = tuple(name for name in _POLICY_OPTIONS if name != "allow_unconfined")


def with_terms(*names: str) -> Callable[[Command], Command]:
    """Give a command these policy options. It receives those that were set in its parameter `terms`."""
    return with_group("terms", {name: _POLICY_OPTIONS[name] for name in names})


def with_group(parameter: str, group: dict[str, Any]) -> Callable[[Command], Command]:
    """Give a command a group of options. It receives those that were set as one dict."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**values: Any) -> int:
            given = {name: values.pop(name) for name in group}
            values[parameter] = {key: value for key, value in given.items() if value is not None and value is not False}
            return command(**values)

        parameters = [item for item in inspect.signature(command).parameters.values() if item.name != parameter]
        for name, annotation in group.items():
            default = False if annotation.__origin__ is bool else None
            parameters.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
            )
        vars(wrapper)["__signature__"] = inspect.Signature(parameters)
        wrapper.__annotations__ = {item.name: item.annotation for item in parameters}
        return wrapper

    return decorate


def policy_from(terms: Terms, device: str | None = None) -> "Policy":
    """`device` stands in for --device where that has been resolved already."""
    from pydantic import ValidationError

    from kernelwright.core.policy import BASELINES, Policy, dtype_name
    from kernelwright.toolchain.device import resolve_device
    from kernelwright.toolchain.readable import paths_from

    fields = {**terms, "allow_read": paths_from(terms.get("allow_read"))}
    if fields.pop("no_timing", False):
        fields["timing"] = False
    for key in fields.keys() & {"dtype", "autocast"}:
        fields[key] = dtype_name(fields[key])
    if "dynamic" in fields:
        fields["dynamic"] = tuple(name.strip() for given in fields["dynamic"] for name in given.split(","))
    if "baselines" in fields:
        fields["baselines"] = tuple(dict.fromkeys(name.strip() for name in fields["baselines"].split(",")))
        for name in fields["baselines"]:
            if name not in BASELINES:
                raise UsageError(f"There is no baseline named {name!r}", f"Choose from: {', '.join(BASELINES)}.")
    try:
        policy = Policy.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        flag = f"--{first['loc'][0]}".replace("_", "-") if first["loc"] else "an option"
        raise UsageError(f"Bad value for {flag}: {first['input']}", f"{first['msg']}.") from None
    return policy.with_(device=device or resolve_device(terms.get("device")))


def path_from(name: str) -> Path:
    if not name:
        raise UsageError("A path is empty", "Check that the variable which holds it is set.")
    return Path(os.path.expanduser(name))


def sizes_from(settings: list[str] | None) -> dict[str, Any]:
    from kernelwright.tasks import parse_setting

    return dict(map(parse_setting, settings or ()))
