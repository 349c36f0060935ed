"""What the models of diffusers do: look names up in `__dict__`, and turn a sequence back into a single image."""

import pytest
import torch
from compiler.guarded import kernels_ran, optimised
from compiling import assert_same
from torch import nn

from kernelwright.compiler.api import NotCapturable


class Looks(nn.Module):
    def __init__(self):
        super().__init__()
        self.settings = {"scale": 2.0}
        self.register_buffer("shift", torch.ones(3))

    def has(self, name):
        return name in self.__dict__

    def forward(self, x):
        return (x * self.__dict__["settings"]["scale"] + self.has("shift") + 2 * ("extra" in self.__dict__)).sin()


CHANGES = {
    "a value": lambda model: model.settings.update(scale=3.0),
    "a new name": lambda model: setattr(model, "extra", None),
    "a buffer that becomes an attribute": lambda model: vars(model).update(shift=model._buffers.pop("shift")),
}


@pytest.mark.parametrize("change", CHANGES)
def test_only_the_names_that_were_looked_up_are_guarded(change):
    model, x = Looks(), torch.randn(3)
    result = optimised(model, x)
    model.unrelated = 1
    assert kernels_ran(result, model, x)
    CHANGES[change](model)
    assert not kernels_ran(result, model, x)


def test_any_other_use_of_the_dict_is_refused():
    class Counts(nn.Module):
        def forward(self, x):
            return x * len(self.__dict__)

    with pytest.raises(NotCapturable):
        optimised(Counts(), torch.randn(3))


@pytest.mark.parametrize("batch", [1, 2])
def test_an_image_from_a_sequence_has_eagers_memory_format(batch):
    class Unflattens(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.conv = nn.GroupNorm(2, 4), nn.Conv2d(4, 3, 3)

        def forward(self, tokens, image):
            return self.conv(self.norm((tokens.transpose(1, 2).reshape(image.shape) + image) / 2))

    model, inputs = Unflattens(), (torch.randn(batch, 25, 4), torch.randn(batch, 4, 5, 5))
    with torch.no_grad():
        ours, theirs = optimised(model, *inputs).fast(*inputs), model(*inputs)
    assert_same(ours, theirs, slack=8)
    assert ours.stride()[1:] == theirs.stride()[1:]


def test_a_configs_list_of_defaults_may_have_any_order():
    """It is made from a set, so a saved result would be refused in most other processes."""
    diffusers = pytest.importorskip("diffusers")

    class Scales(diffusers.ModelMixin, diffusers.ConfigMixin):
        config_name = "config.json"

        @diffusers.configuration_utils.register_to_config
        def __init__(self, first=2.0, second=3.0, names=None):
            super().__init__()

        def forward(self, x):
            return (x * self.config.first + self.config.names.index("second")).sin()

    model, x = Scales(names=["first", "second"]), torch.randn(3)
    result = optimised(model, x)
    model.config["_use_default_values"].reverse()
    assert kernels_ran(result, model, x)
    model.config["names"].reverse()
    assert not kernels_ran(result, model, x)
