"""Identifiers for generated code."""

import builtins
import keyword
import re
from collections.abc import Iterable

_CPP = """auto bool break case char const default delete do double enum extern float goto inline int long namespace new
operator private public register short signed sizeof static struct switch template this throw typedef union unsigned
using virtual void volatile xor friend mutable export concept requires true false unix linux compl explicit catch
alignas alignof and_eq asm bitand bitor char8_t char16_t char32_t co_await co_return co_yield const_cast consteval
constexpr constinit decltype dynamic_cast noexcept not_eq nullptr or_eq protected reinterpret_cast static_assert
static_cast thread_local typeid typename typeof wchar_t xor_eq INFINITY INLINE NAN NULL"""
_CUDA = "threadIdx blockIdx blockDim gridDim warpSize"
RESERVED = frozenset([*keyword.kwlist, *vars(builtins), *_CPP.split(), *_CUDA.split()])


class Names:
    """Hands out names that are valid in Python and in C++, each once."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = set(taken)
        self.counts: dict[str, int] = {}

    def fresh(self, hint: str) -> str:
        stem = re.sub(r"[^A-Za-z0-9]+", "_", hint).strip("_") or "value"
        stem = f"t{stem}" if stem[0].isdigit() else f"{stem}_" if stem in RESERVED else stem
        name = stem
        while name in self.taken:
            self.counts[stem] = self.counts.get(stem, 1) + 1
            name = f"{stem.rstrip('_')}_{self.counts[stem]}"
        self.taken.add(name)
        return name


def short_op(op: str) -> str:
    return "attention" if "attention" in op else op
