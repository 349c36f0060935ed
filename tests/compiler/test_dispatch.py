"""Calls that mean the same run the same kernels. Any other is counted, and explained."""

import functools
import warnings

import pytest
import torch
from compiling import assert_same, load, plan_for
from torch import nn


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.bias = nn.Linear(8, 8), 1.0

    def forward(self, x, mask=None, how="sin", *, twice=False):
        y = getattr(self.layer(x), how)() + self.bias
        return (y if mask is None else y * mask) * (1 + twice)


def fast_form(target, *args, **kwargs):
    fast = load(plan_for(target, args, "cpp", kwargs), target).fast
    return fast, type(fast).forward.__globals__["_USAGE"]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("example", [{}, {"mask": None, "twice": False}])
def test_position_keyword_and_defaults_make_no_difference(example):
    model, x = Scaled(), torch.randn(4, 8)
    fast, usage = fast_form(model, x, **example)
    calls = [((x,), {}), ((), {"x": x}), ((x, None, "sin"), {}), ((), {"twice": False, "x": x, "how": "sin"})]
    for args, kwargs in calls:
        assert_same(fast(*args, **kwargs), model(x))
    assert (usage.kernel_calls, usage.fallback_calls) == (4, 0)
    assert_same(fast(x, twice=0), model(x)), assert_same(fast(x, how="cos"), model(x, how="cos"))
    for args, kwargs in [((x,), {"x": x}), ((), {}), ((x, None, "sin", False), {}), ((x,), {"other": 1})]:
        with pytest.raises(TypeError):
            fast(*args, **kwargs)
    assert usage.kernel_calls == 4


def test_a_changed_default_is_seen(monkeypatch):
    model, x = Scaled(), torch.randn(4, 8)
    fast, _ = fast_form(model, x, how="sin")
    monkeypatch.setattr(Scaled.forward, "__defaults__", (None, "cos"))
    assert_same(fast(x), model(x))


def test_a_users_decorator_may_tell_position_from_keyword():
    def doubling(function):
        return functools.wraps(function)(lambda *args, **kwargs: function(*(2 * each for each in args), **kwargs))

    function, x = doubling(lambda x: x.sin()), torch.randn(9)
    fast, usage = fast_form(function, x)
    assert_same(fast(x=x), x.sin())
    assert usage.kernel_calls == 0


def test_a_parameter_that_is_only_positional_stays_so():
    fast, _ = fast_form(lambda x, /: x.sin(), torch.randn(9))
    with pytest.raises(TypeError):
        fast(x=torch.randn(9))


LAYOUTS = {
    "sliced": lambda: torch.randn(9, 20)[1::2, 3:11],
    "transposed": lambda: torch.randn(8, 4).T,
    "expanded": lambda: torch.randn(8).expand(4, 8),
}
FUNCTIONS = {
    "a layer first": (Scaled(), {"sliced", "transposed", "expanded"}),
    "pointwise": (lambda x: x.sin() + 1, {"sliced"}),
    "returns a view": (lambda x: (x.sin(), x[0]), set()),
    "asks": (lambda x: x.sin() + x.is_contiguous(), set()),
    "addresses": (lambda x: x.as_strided((3,), (2,)).sin(), set()),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_another_layout_is_copied_only_where_nothing_shows_it(name):
    function, served = FUNCTIONS[name]
    fast, usage = fast_form(function, torch.randn(4, 8))
    for layout, make in LAYOUTS.items():
        before, x = usage.kernel_calls, make()
        ours, theirs = (torch.utils._pytree.tree_leaves(each(x)) for each in (fast, function))
        assert_same(ours, theirs)
        assert [each.stride() for each in ours] == [each.stride() for each in theirs]
        assert (usage.kernel_calls > before) == (layout in served), layout


def test_a_slice_that_is_written_to_gets_the_write():
    fast, _ = fast_form(lambda x: x.add_(1).sin(), torch.randn(4, 8))
    fast((whole := torch.zeros(4, 16))[:, ::2])
    assert whole.sum() == 32


def test_each_reason_is_in_the_users_terms_and_warns_once():
    model, x = Scaled(), torch.randn(4, 8)
    fast, usage = fast_form(model, x)
    with warnings.catch_warnings(record=True, action="always") as seen:
        fast(x, x), fast(x, mask=x), fast(x[:3]), fast(x[:2]), fast(x, twice=True)
        with torch.enable_grad():
            fast(x)
        with torch.autocast("cpu"):
            fast(x)
        model.bias = 2.0
        fast(x)
    assert {reason.partition(" in every call")[0]: count for reason, count in usage.reasons.items()} == {
        "`mask` was None": 2,
        "dimension 0 of `x` was 4": 2,
        "`twice` was False": 1,
        "gradients were off, as under torch.no_grad(),": 1,
        "autocast was off": 1,
        "model.bias has changed since the kernels were made": 1,
    }
    assert (len(seen), usage.fallback_calls, usage.kernel_calls) == (6, 8, 0)


def test_the_order_of_keywords_counts_where_forward_can_see_it():
    def joined(model, *, by=1, **parts):
        return torch.cat(list(parts.values())).sin() + model

    x, y = torch.randn(2, 5)
    fast, usage = fast_form(joined, model=x[0], a=x, b=y)
    assert_same(fast(b=y, a=x, model=x[0]), joined(x[0], b=y, a=x))
    assert_same(fast(x[0], b=y, a=x, by=1), joined(x[0], b=y, a=x))
    assert_same(fast(a=x, by=1, b=y, model=x[0]), joined(x[0], a=x, b=y))
    assert usage.kernel_calls == 1


def test_a_copy_hides_nothing_that_forward_asks_of_an_argument():
    def function(x):
        return x.sin() * getattr(x, "scale", 1.0) + x.requires_grad

    fast, _ = fast_form(function, torch.randn(4, 8))
    marked, tracked = LAYOUTS["sliced"](), LAYOUTS["sliced"]().detach().requires_grad_()
    marked.scale = 5.0
    assert_same([fast(marked), fast(tracked)], [function(marked), function(tracked)])


def test_one_channel_of_a_channels_last_image_gives_eagers_strides():
    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU())
    x = torch.randn(2, 3, 8, 8).contiguous(memory_format=torch.channels_last)[:, :1]
    assert fast_form(model, torch.randn(2, 1, 8, 8))[0](x).stride() == model(x).stride()


def test_a_warning_points_at_the_caller():
    fast, _ = fast_form(torch.nn.Tanh(), torch.randn(4, 8))
    with pytest.warns(UserWarning, match="`input` was contiguous") as seen:
        fast(LAYOUTS["transposed"]())
    assert seen[0].filename == __file__
