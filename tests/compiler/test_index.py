"""Index algebra against brute force."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from kernelwright.compiler.ir.index import Axis, Digit, dense_strides, expr, ravel, unravel

AXES = (Axis("a", 4), Axis("b", 6), Axis("c", 9))
POINTS = list(itertools.product(*(range(axis.extent) for axis in AXES)))
seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)


def extend(parts):
    size, factor = st.sampled_from([1, 2, 3, 4, 6, 9, 12, 54]), st.integers(-9, 54)
    return st.one_of(
        st.tuples(parts, parts).map(
            lambda p: (p[0][0] + p[1][0], [x + y for x, y in zip(p[0][1], p[1][1], strict=True)])
        ),
        st.tuples(parts, factor).map(lambda p: (p[0][0] * p[1], [x * p[1] for x in p[0][1]])),
        st.tuples(parts, factor).map(lambda p: (p[0][0] + p[1], [x + p[1] for x in p[0][1]])),
        st.tuples(parts, size).map(lambda p: (p[0][0] // p[1], [x // p[1] for x in p[0][1]])),
        st.tuples(parts, size).map(lambda p: (p[0][0] % p[1], [x % p[1] for x in p[0][1]])),
        st.tuples(parts, size).map(lambda p: (p[0][0].capped(p[1]), [min(x, p[1]) for x in p[0][1]])),
    )


variables = [(expr(axis), [point[at] for point in POINTS]) for at, axis in enumerate(AXES)]


@seeded
@given(st.recursive(st.sampled_from(variables), extend, max_leaves=8))
def test_simplified_expressions_keep_their_values_and_bounds(case):
    index, expected = case
    for point, value in list(zip(POINTS, expected, strict=True))[::5]:
        assert index.substitute({axis: expr(at) for axis, at in zip(AXES, point, strict=True)}) == expr(value)
    assert index.low <= min(expected)
    assert max(expected) <= index.high
    assert all(atom.inner.low >= 0 for atom in index.atoms() if isinstance(atom, Digit))


@seeded
@given(st.lists(st.integers(1, 7), min_size=1, max_size=5))
def test_unravelling_and_ravelling_cancel(shape):
    flat = expr(Axis("i", dense_strides([1, *shape])[0]))
    assert ravel(unravel(flat, shape), dense_strides(shape)) == flat
    index = tuple(expr(Axis(f"d{dim}", size)) for dim, size in enumerate(shape))
    assert unravel(ravel(index, dense_strides(shape)), shape) == index
