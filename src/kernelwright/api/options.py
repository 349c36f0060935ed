"""Python's keywords as a Policy."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from kernelwright.core.errors import UsageError
from kernelwright.core.policy import Policy, dtype_name
from kernelwright.toolchain import readable
from kernelwright.toolchain.device import resolve_device


def _entries(dynamic: Any) -> tuple[str, ...]:
    """Dimensions of all arguments, or by argument; each as a number, or as a number with a name."""

    def listed(argument: object, dims: Any) -> list[str]:
        if isinstance(dims, Mapping):
            return [f"{argument}:{dim}={name}" for dim, name in dims.items()]
        given = dims if isinstance(dims, list | tuple | set | range) else [dims]
        return [each if isinstance(each, str) and argument == "*" else f"{argument}:{each}" for each in given]

    if dynamic is None or dynamic is False:
        return ()
    if isinstance(dynamic, Mapping) and not all(isinstance(name, str) for name in dynamic.values()):
        return tuple(entry for argument, dims in dynamic.items() for entry in listed(argument, dims))
    return tuple(listed("*", dynamic))


def policy_from(policy: Policy | None, device: str | None, options: dict[str, Any]) -> Policy:
    """`policy` with `options` applied. With no device in either, the GPU if there is one."""
    if "trusted" in options:
        raise UsageError("Bad option trusted: only the compiler's own results are", "Leave it out.")
    if "timeout" in options:
        options = {"timeout_s" if name == "timeout" else name: value for name, value in options.items()}
    types = {key: dtype_name(options[key]) for key in ("dtype", "autocast") if options.get(key)}
    if isinstance(names := options.get("baselines"), str):
        options = {**options, "baselines": tuple(name.strip() for name in names.split(","))}
    if "allow_read" in options:
        options = {**options, "allow_read": readable.paths_from(options["allow_read"])}
    options = {**options, **types, **({"dynamic": _entries(options["dynamic"])} if "dynamic" in options else {})}
    try:
        return (policy or Policy()).with_(
            device=resolve_device(device or (policy.device if policy else None)), **options
        )
    except ValidationError as error:
        problem = error.errors()[0]
        known = ", ".join(name.replace("timeout_s", "timeout") for name in Policy.model_fields if name != "trusted")
        remedy = f"Beside the function's own arguments, the options are: {known}." * (
            problem["loc"][0] not in Policy.model_fields
        )
        raise UsageError(f"Bad option {problem['loc'][0]}: {problem['msg']}", remedy) from None
