"""Makes a written class stand in for a user's own module or function, which has no task file."""


def _live_model():
    """The base of the written class. Its forward is that of whatever it is later joined to."""
    import torch

    class Model(torch.nn.Module):
        _runs_kernels = True

        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    return Model


def _drop_in(written):
    """`ModelNew(original)` shares the original's weights and leaves it as it is."""
    import torch

    class Function(torch.nn.Module):
        def __init__(self, function):
            super().__init__()
            self.function = function
            if isinstance(owner := getattr(function, "__self__", None), torch.nn.Module):
                self.owner = owner

        def forward(self, *args, **kwargs):
            return self.function(*args, **kwargs)

    def join(original):
        original = original if isinstance(original, torch.nn.Module) else Function(original)
        model = object.__new__(type(type(original).__name__, (written, type(original)), {"_runs_kernels": True}))
        model.__dict__ = vars(original)
        return model

    return join
