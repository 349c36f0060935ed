"""Runs the reference in float64, as the same function.

Code that asks for a tensor's dtype, to branch on it or to look up its limits, is told what it was told in the task's
own run. So are PyTorch's ops whose defaults follow the dtype.
"""

import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import CodeType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}
QUERIES = {"dtype", "itemsize", "nbytes", "element_size", "type", "result_type"}
NARROW_TYPE_NAMES = ("FloatTensor", "HalfTensor", "BFloat16Tensor")
AUTOGRAD = ("torch.autograd", "torch.utils.checkpoint")
"""Modules that ask for dtypes only to check their own tensors, and must be told the real ones."""
SPLIT_DIMS = {"linear": 0, "embedding": 1}
"""For each op, the dimension of its weight that becomes the last one of its result."""
BLOCK_ELEMENTS = 1 << 25
Site = tuple[CodeType, int, str]
Dtypes = dict[Site, list[Any]]
"""By the place in the code that asks, the answers of the task's own run, in order."""


def _rank_cutoff(matrix: Tensor, limits: torch.finfo, given: dict[str, Any]) -> dict[str, Any]:
    has_own = any(value is not None and not isinstance(value, bool) for value in given.values())
    return {} if has_own else {"rtol": limits.eps * max(matrix.shape[-2:])}


DEFAULTS: dict[str, tuple[tuple[str, ...], Callable[[Tensor, torch.finfo, dict[str, Any]], dict[str, Any]]]] = {
    "rms_norm": (("normalized_shape", "weight", "eps"), lambda x, limits, _: {"eps": _rms_eps(limits)}),
    "nan_to_num": (("nan", "posinf", "neginf"), lambda x, limits, _: {"posinf": limits.max, "neginf": limits.min}),
    "linalg_pinv": (("rcond", "hermitian"), _rank_cutoff),
    "linalg_matrix_rank": (("tol", "hermitian"), _rank_cutoff),
    "linalg_lstsq": (("b", "rcond"), lambda x, limits, _: {"rcond": limits.eps * max(x.shape[-2:])}),
}
"""For each op, its parameters after the first, and the defaults that it takes from the first one's dtype."""


class UnknownSite(BaseException):
    """The code asks for a dtype at a place that no run in the task's own dtypes has been seen to reach."""


def _rms_eps(limits: torch.finfo) -> float:
    """It is that of the type in which the op computes."""
    return min(limits.eps, torch.finfo(torch.float32).eps)


def widened(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype in WIDER:
        return value.to(WIDER[value.dtype])
    return WIDER.get(value, value) if isinstance(value, torch.dtype) else value


def _name_of(func: Any) -> str:
    name: str = getattr(func, "__name__", "")
    return func.__self__.__name__ if name == "__get__" and getattr(func.__self__, "__name__", "") in QUERIES else name


def _site(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Site | None:
    """For a call that depends on a dtype. To be called from `__torch_function__`."""
    is_query = name in QUERIES and (name != "type" or len(args) + len(kwargs) == 1)
    if not is_query and name.removesuffix("_") not in DEFAULTS:
        return None
    caller = sys._getframe(2)
    is_tasks = caller.f_globals.get("__package__") != __package__ and caller.f_globals.get("__name__") not in AUTOGRAD
    return (caller.f_code, caller.f_lasti, name) if is_tasks else None


def _subject(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    return next(each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))


class RecordDtypes(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.dtypes: Dtypes = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_of(func), kwargs or {}
        result = func(*args, **kwargs)
        if site := _site(name, args, kwargs):
            self.dtypes.setdefault(site, []).append(result if name in QUERIES else _subject(args, kwargs).dtype)
        return result


class _Widen(TorchFunctionMode):
    def __init__(self, dtypes: Dtypes, strict: bool, in_blocks: bool) -> None:
        super().__init__()
        self._dtypes, self._strict, self._in_blocks = dtypes, strict, in_blocks
        self._visits = Counter[Site]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_of(func), kwargs or {}
        if site := _site(name, args, kwargs):
            if answers := self._dtypes.get(site):
                answer = answers[self._visits[site] % len(answers)]
                self._visits[site] += 1
                if name in QUERIES:
                    return answer
                args, kwargs = _with_defaults(name.removesuffix("_"), answer, args, kwargs)
            elif self._strict:
                raise UnknownSite
        if name in ("float", "half", "bfloat16"):
            return args[0].double()
        if name == "view" and len(args) == 2 and isinstance(args[1], torch.dtype) and widened(args[1]) == args[0].dtype:
            return args[0]
        if name in ("__get__", "__set__", "view"):
            return func(*args, **kwargs)
        if name == "type" and len(args) > 1 and isinstance(args[1], str) and args[1].endswith(NARROW_TYPE_NAMES):
            return args[0].double()
        if self._in_blocks and func in (F.linear, F.embedding) and _is_too_large_to_widen(args, kwargs):
            return _by_blocks(func, SPLIT_DIMS[name], args, kwargs)
        kept = int(name == "__setitem__" or (name.endswith("_") and not name.endswith("__")))  # updated in place
        others, kwargs = pytree.tree_map(widened, (args[kept:], kwargs), is_leaf=_is_size)
        with _without_cudnn() if name.startswith("conv_transpose") and _has_few_columns(*args) else nullcontext():
            return func(*args[:kept], *others, **kwargs)


def _is_too_large_to_widen(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    given, weight, bias, *_ = *args, None, None, None
    if type(weight) is not torch.nn.Parameter or weight.dtype not in WIDER or weight.numel() <= BLOCK_ELEMENTS:
        return False
    is_plain = weight.dim() == 2 and not given.is_nested and not any(isinstance(x, Tensor) for x in kwargs.values())
    return is_plain and (not isinstance(bias, Tensor) or bias.shape == weight.shape[:1])


def _by_blocks(func: Any, dim: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """A vocabulary's weights in float64 can take more memory than all of a model's activations."""
    given, weight, *others = args
    given, step, parts = widened(given), max(1, BLOCK_ELEMENTS // weight.shape[1 - dim]), []
    for start in range(0, weight.shape[dim], step):
        block = weight.narrow(dim, start, min(step, weight.shape[dim] - start))
        rest = (widened(each[start : start + step]) if isinstance(each, Tensor) else each for each in others)
        parts.append(func(given, widened(block), *rest, **kwargs))
    return torch.cat(parts, -1)


def _with_defaults(
    name: str, dtype: torch.dtype, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if dtype not in WIDER:
        return args, kwargs
    parameters, defaults = DEFAULTS[name]
    subject = _subject(args, kwargs)
    given = dict(zip(parameters, args[1:], strict=False)) | {k: v for k, v in kwargs.items() if v is not subject}
    missing = {k: v for k, v in defaults(subject, torch.finfo(dtype), given).items() if given.get(k) is None}
    positional = (missing.pop(key, value) for key, value in zip(parameters, args[1:], strict=False))
    return (*args[:1], *positional), kwargs | missing


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """Its transposed convolutions are very slow in float64. PyTorch's own multiplies matrices, a sample at a time."""
    was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


def _has_few_columns(x: Tensor | None = None, weight: Tensor | None = None, *_: object) -> bool:
    """Whether a GPU has room for all of one sample's products."""
    if x is None or weight is None or not x.is_cuda:
        return False
    count = math.prod(weight.shape[1:]) * math.prod(x.shape[2 - weight.dim() :])
    return count < min(2**31, torch.cuda.mem_get_info(x.device)[0] / 8 / 4)


def _is_size(value: Any) -> bool:
    return isinstance(value, torch.Size)


@contextmanager
def modes_in_backward() -> Iterator[None]:
    """Keeps function modes on in a backward pass, so that what a checkpoint runs again is widened as it was at first.

    A mode is off within any call that it is shown, so it is not shown `grad` and `backward`.
    """
    names = vars(torch.autograd)
    original, names["has_torch_function"] = names["has_torch_function"], lambda _: False
    try:
        yield
    finally:
        names["has_torch_function"] = original


@contextmanager
def in_float64(dtypes: Dtypes, strict: bool, casts: bool = True, in_blocks: bool = False) -> Iterator[None]:
    """Widens the new tensors, and with `casts` the casts and constants, that the reference has written into it.

    The latter turns off PyTorch's use of nested tensors in a transformer, which sets padded positions to zero.
    With `strict`, raises UnknownSite where `dtypes` has no answer.
    With `in_blocks`, large weights are widened in parts.
    """
    default, finfo, get_default_dtype = torch.get_default_dtype(), torch.finfo, torch.get_default_dtype
    torch.set_default_dtype(torch.float64)
    vars(torch).update(finfo=lambda type=default: finfo(type), get_default_dtype=lambda: default)
    try:
        with _Widen(dtypes, strict, in_blocks) if casts else nullcontext():
            yield
    finally:
        vars(torch).update(finfo=finfo, get_default_dtype=get_default_dtype)
        torch.set_default_dtype(default)
