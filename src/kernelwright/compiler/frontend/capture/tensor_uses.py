"""What a traced call does with tensors that its graph does not show."""

import re
import sys
import types
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelwright.compiler.frontend.capture.reads import Reads, is_followed
from kernelwright.compiler.frontend.capture.state_runtime import _is_standard
from kernelwright.compiler.frontend.guards import NotCapturable, equals

_HOOKS = ("register_hook", "register_post_accumulate_grad_hook", "retain_grad")
_UNSEEN = "grad_fn is_leaf _base _version _is_view is_inference data_ptr untyped_storage is_set_to is_pinned is_shared"
_VALUES = "item tolist numpy __array__ __bool__ __int__ __index__ __float__ __complex__ __contains__ equal allclose"
_VALUES += " __format__ __repr__"
_FAILING = re.compile(
    "linalg|cholesky|inverse|solve|index|gather|scatter|embedding|take|one_hot|nll_loss|cross_entropy|multinomial|assert"
)
"""Ops that raise for some values."""
_LAYOUTS = ("stride", "is_contiguous", "dim_order", "storage_offset")
_CASTS = ("float", "double", "half", "bfloat16")
_ABOUT = ("size", "dim", "numel", "__len__", "__hash__", "is_floating_point", "is_complex", "element_size")


def _is_real(value: Any) -> bool:
    """A tensor that is neither a weight nor an argument. The tracer freezes numbers from it, but not from a view."""
    return type(value) in (Tensor, torch.nn.Parameter)


class TensorUses(TorchFunctionMode):
    def __init__(self, reads: Reads) -> None:
        super().__init__()
        self.reads = reads
        self.asked: set[str] = set()
        """Of `requires_grad` and `storage_offset`."""
        self.methods: set[str] = set()
        self.reads_strides = False
        """Whether another layout of an argument could change a value."""
        self.settings: dict[str, None] = {}

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = (each for each in (func, *args, *kwargs.values()) if type(each) is types.FunctionType)
        if self.reads.paused or not all(_is_standard(each.__globals__.get("__name__")) for each in given):
            return func(*args, **kwargs)
        frame = sys._getframe(1 + (sys._getframe(1).f_code.co_name == "_passed_on"))  # of ragged/hooks.py
        caller, tracer = str(frame.f_globals.get("__name__")), sys.gettrace()
        sys.settrace(None)  # it would slow the op's tracing threefold
        try:
            return self.reads.unrecorded(self.checked, func, args, kwargs, caller)
        except NotCapturable as reason:
            self.reads.refusals.append(str(reason))  # the traced code may catch it
            raise
        finally:
            sys.settrace(tracer)

    def checked(self, func: Any, args: Any, kwargs: Any, caller: str) -> Any:
        name = access = getattr(func, "__name__", "")
        if access in ("__get__", "__set__", "__delete__"):
            name = getattr(func.__self__, "__name__", "")
        is_models = is_followed(caller) and not _is_standard(caller)
        if name in _HOOKS:
            raise NotCapturable("it registers a hook on a tensor")
        if name == "grad":
            raise NotCapturable("it reads or sets a tensor's .grad; pass gradients as arguments instead")
        if name == "data":
            if access != "__get__":
                raise NotCapturable("it assigns to a tensor's .data")
            return args[0].detach()
        if is_models and name in _UNSEEN.split():
            raise NotCapturable(f"it asks for a tensor's {name}")
        is_real = any(map(_is_real, args))
        if is_real and name in _VALUES.split():
            raise NotCapturable("its control flow or a size depends on the values in a tensor")
        if is_real and name in ("requires_grad_", "requires_grad") and access != "__get__":
            raise NotCapturable("it changes whether a weight needs a gradient")
        is_lookup = name in ("__getitem__", "__setitem__") and any(map(torch.is_tensor, tree_leaves(args[1])))
        if (is_lookup or _FAILING.search(name)) and self.reads.is_in_try(sys._getframe()):
            raise NotCapturable(f"it would catch an error from {name.strip('_')}")
        self.asked |= {name} if is_models and name in ("requires_grad", "storage_offset") else set()
        self.methods |= {name} if is_models and name == access and getattr(Tensor, name, None) is func else set()
        self.reads_strides |= "as_strided" in name or name.endswith("_scatter") or (is_models and name in _LAYOUTS)
        if access == name and name not in (*_LAYOUTS, *_ABOUT) and any(map(_is_real, tree_leaves((args, kwargs)))):
            args, kwargs = tree_map_only(_is_real, torch.ops.aten.alias.default, (args, kwargs))
        if func is torch._assert_async and len(args) + len(kwargs) == 1:  # with no message, it would be dropped
            args, kwargs = (*args, *kwargs.values(), "Expected a tensor with a single nonzero value"), {}
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            self.note_defaults(name, tree_leaves((args, kwargs)), result)
        return result

    def note_defaults(self, name: str, given: list[Any], result: Tensor) -> None:
        dtypes = {
            each.dtype if isinstance(each, Tensor) else each for each in given if isinstance(each, Tensor | torch.dtype)
        }
        has_fraction = any(isinstance(each, float | torch.SymFloat) for each in given)
        is_inexact = result.is_floating_point() or result.is_complex() or has_fraction
        if is_inexact and name not in _CASTS and not any(each.is_floating_point or each.is_complex for each in dtypes):
            self.settings[equals("torch.get_default_dtype()", torch.get_default_dtype())] = None
        if not any(isinstance(each, Tensor | torch.device | str) for each in given):
            self.settings[equals("torch.get_default_device()", torch.get_default_device())] = None
