"""Helpers that are copied into generated files that return logits beside their loss."""

import copy
from typing import Any

import torch
from torch.utils._pytree import tree_map_only


class _LazyLogits(torch.Tensor):
    """A tensor that is computed when it is first read."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _make: Any
    _value: Any

    @staticmethod
    def __new__(cls, make: Any, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
        lazy: Any = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        lazy._make, lazy._value = make, None
        torch._C._set_throw_on_mutable_data_ptr(lazy)  # C++ that asks for its memory would otherwise get null
        return lazy

    def _computed(self) -> Any:
        if self._value is None:
            with torch.no_grad(), torch.inference_mode(False), torch._C._DisableAutocast():
                self._value, self._make = self._make(), None
        return self._value

    def _plain(self) -> Any:
        return self._computed().detach().requires_grad_(self.requires_grad)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first: Any = args[0] if args else None
        kwargs = kwargs or {}
        if func is torch.ops.aten._to_copy.default and first._value is None and kwargs.keys() == {"dtype"}:
            make, dtype = first._make, kwargs["dtype"]  # as accelerate does to every output
            return cls(lambda: make().to(dtype), first.shape, dtype, first.device)
        args, kwargs = tree_map_only(cls, cls._computed, (args, kwargs))
        result = func(*args, **kwargs)
        if torch.Tag.inplace_view in func.tags and isinstance(first, cls):
            with torch._C._DisableTorchDispatch():
                return first.set_(first._value)  # which has another shape now
        return result

    # These do not go through the dispatcher.

    @property
    def data(self) -> Any:
        return self._computed().data

    @data.setter
    def data(self, value: Any) -> None:
        self._value, self._make = value.data, None
        torch.Tensor.data.__set__(self, self._value)  # type: ignore[attr-defined]

    def apply_(self, function: Any) -> Any:
        self._plain().apply_(function)
        return self

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._plain().__dlpack__(*args, **kwargs)

    def tolist(self) -> Any:
        return self._computed().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._plain().numpy(force=force)

    def data_ptr(self) -> Any:
        return self._computed().data_ptr()

    def untyped_storage(self) -> Any:
        return self._computed().untyped_storage()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(self.clone() if self.requires_grad else self._computed(), memo)


class _Head(torch.autograd.Function):
    """It keeps copies of its operands, since the logits may be read after an optimizer has changed the weights."""

    @staticmethod
    def forward(ctx: Any, recipe: Any, dtype: torch.dtype, *operands: torch.Tensor) -> Any:
        ctx.recipe, ctx.copies = recipe, (copies := [each.detach().clone() for each in operands])
        ctx.set_materialize_grads(False)
        shape = (*operands[0].shape[:-1], operands[1].shape[0])
        return _LazyLogits(lambda: recipe(*copies), shape, dtype, operands[0].device)

    @staticmethod
    def backward(ctx: Any, upstream: Any) -> Any:
        if torch.is_grad_enabled() and upstream is not None:  # the original code will run again, head and all
            call, place = ctx.next_functions[0]
            if not hasattr(call, "logit_gradients"):
                raise RuntimeError("These logits have no second derivative. Optimise with lazy_logits=False.")
            call.logit_gradients[place] = upstream
            return (None,) * len(ctx.needs_input_grad)
        needs = [need and upstream is not None for need in ctx.needs_input_grad[2:]]
        operands = [each.detach().requires_grad_(need) for each, need in zip(ctx.copies, needs, strict=True)]
        wanted = [each for each in operands if each.requires_grad]
        with torch.enable_grad(), torch._C._DisableAutocast():
            found = iter(torch.autograd.grad(ctx.recipe(*operands), wanted, upstream) if wanted else ())
        return None, None, *(next(found) if need else None for need in needs)
