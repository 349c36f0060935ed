"""Keeps written kernels to the calls that they were verified for."""


def _form_of(value, gradients: bool) -> object:
    """What a kernel may take for granted about an argument or a weight."""
    import torch

    if type(value) is torch.Tensor or type(value) is torch.nn.Parameter:
        if gradients and value.requires_grad:
            return "needs a gradient"
        if value.layout is not torch.strided or value.is_neg() or value.is_conj():
            return (value.shape, value.layout, value.dtype, value.is_neg(), value.is_conj())
        return (value.shape, value.stride(), value.dtype, value.is_cpu, value.is_cuda)
    if isinstance(value, tuple | list):
        return [_form_of(each, gradients) for each in value]
    if isinstance(value, dict):
        return {name: _form_of(each, gradients) for name, each in value.items()}
    return value if value is None or type(value) in (bool, int, str) else type(value).__name__


def _guarded(written, original, call: list, state, weights: list):
    """A forward that runs `written` on calls like the verified one, and `original` on all others."""
    import functools

    import torch

    @functools.wraps(written)
    def forward(self, *args, **kwargs):
        gradients = torch.is_grad_enabled()
        watched = torch.compiler.is_compiling() or torch._C._get_tracing_state() or torch._C._is_any_autocast_enabled()
        transformed = torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
        if watched or transformed or _form_of((args, kwargs), gradients) != call:
            return original(self, *args, **kwargs)
        is_set_up = (found := state.read(self)) is not None and _form_of(found, gradients) == weights
        return (written if is_set_up else original)(self, *args, **kwargs)

    return forward
