"""Keeps written kernels to the calls that they were verified for."""


def _form_of(value, gradients: bool) -> object:
    """What a kernel may take for granted about an argument or a weight."""
    import torch

    if type(value) is torch.Tensor or type(value) is torch.nn.Parameter:
        if gradients and value.requires_grad:
            return "needs a gradient"
        if value.layout is not torch.strided or value.is_neg() or value.is_conj():
            return (value.shape, value.layout, value.dtype, value.is_neg(), value.is_conj())
        is_unaligned = not value.is_cpu and value.storage_offset() * value.itemsize % 16 != 0  # a wide load would fault
        return (value.shape, value.stride(), value.dtype, value.is_cpu, value.is_cuda, is_unaligned)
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


def _guarded_alone(written, original, call, training: bool, backward: bool, autocast):
    """The same for a class that constructs its own weights. Other calls run the `original` class on those weights.

    `call` is None where sizes are dynamic.
    """
    import torch

    class ModelNew(written):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self._constructed_from, self._originals = (args, kwargs), []

        def forward(self, *args, **kwargs):
            gradients = torch.is_grad_enabled() and not backward
            casts = [str(torch.get_autocast_dtype(each)) for each in ("cpu", "cuda") if torch.is_autocast_enabled(each)]
            is_alike = self.training == training and casts == [f"torch.{autocast}"] * bool(autocast)
            is_trained = gradients and any(each.requires_grad for each in self.parameters())
            form = _form_of((args, kwargs), gradients)
            if is_alike and not is_trained and (form == call if call else "needs a gradient" not in repr(form)):
                return super().forward(*args, **kwargs)
            weights = self.state_dict(keep_vars=True)
            if not self._originals:
                with torch.random.fork_rng():
                    self._originals.append(original(*self._constructed_from[0], **self._constructed_from[1]))
            model = self._originals[0].train(self.training)
            if model.state_dict().keys() != weights.keys():
                raise RuntimeError("The kernels were not verified for this call, and Model has other weights to run it")
            model.to(*[each.device for each in weights.values()][:1] or ["cpu"])
            return torch.func.functional_call(model, dict(weights), args, kwargs)

    return ModelNew
