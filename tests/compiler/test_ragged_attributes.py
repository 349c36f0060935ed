"""A value that depends on data shows the user's code the attributes that it has in eager, and no others."""

import pytest
import torch
from compiler.guarded import kernels_ran, optimised

from kernelwright.compiler.api import NotCapturable

NAMES = "rows", "sizes", "scores", "kind", "tensor", "whole", "axis", "version", "__slots__", "__len__", "__iter__"


def count(value):
    return sum([2**at * hasattr(value, name) for at, name in enumerate(NAMES)])


class Holder:
    """Its property is not rewritten."""

    @property
    def scale(self):
        return getattr(self.value, "version", 3)


def of_rows(x):
    rows = x[x > 0]
    return rows.sum() * count(rows) + getattr(rows, "origin", 5) + rows.real.sum() + rows.data.sum()


def of_a_number(x):
    n = (x > 0).sum().item()
    return x * n + count(n)


def of_a_list(x):
    return x + count((x > 0).long().tolist())


def in_a_property(x):
    holder = Holder()
    holder.value = x[x > 0]
    return holder.value.sum() * holder.scale


@pytest.mark.parametrize("function", [of_rows, of_a_number, of_a_list, in_a_property])
def test_only_eagers_attributes_are_seen(function):
    x = torch.arange(7.0) - 3
    assert kernels_ran(optimised(function, x), function, x)


def stored(x):
    rows = x[x > 0]
    rows.scores = 2
    return rows.sum() * rows.scores


def by_class(x):
    rows = x[x > 0]
    return rows.sum() * (2 if rows.__class__.__name__ == "Batched" else 3)


def a_numbers_method(x):
    return x * (2 if hasattr((x > 0).sum().item(), "bit_length") else 3)


def a_tensors_protocol(x):
    return x * (2 if hasattr(x[x > 0], "__array__") else 3)


@pytest.mark.parametrize("function", [stored, by_class, a_numbers_method, a_tensors_protocol])
def test_what_it_cannot_show_is_not_captured_otherwise_than_eager_has_it(function):
    x = torch.arange(7.0) - 3
    try:
        result = optimised(function, x)
    except NotCapturable:
        return
    assert kernels_ran(result, function, x)
