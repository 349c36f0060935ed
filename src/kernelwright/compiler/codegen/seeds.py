"""Schedules that won on real devices, by target and kind of kernel. `benchmarks/seed_schedules.py` writes the table."""

import ast
import csv
import functools
import math
import re
from pathlib import Path
from typing import Any

from kernelwright.compiler.ir.dtypes import short_name
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.sizes import size_hint
from kernelwright.compiler.ir.values import Load, walk
from kernelwright.compiler.target import Target

TABLE = Path(__file__).with_name("seeds.csv")


def kind_of(kernel: Kernel, target: Target) -> str:
    """The tensor cores, the template, the operands and the sizes, as powers of two. Empty if it is generic."""
    parts = [each for each in kernel.members if each.dot or each.dot_products]
    if not parts or not kernel.payload or not target.mma:
        return ""
    if dot := parts[0].dot:
        tiling = dot.tiling
        sizes = [tiling.batch.extent * tiling.rows.extent, tiling.width, tiling.k.extent]
        traits = [tiling.format, *dict.fromkeys(dot.roles)]
    else:
        rows = parts[0].gemv_axes[1].extent
        sizes = [rows, sum(size_hint(each.rows) for each in parts) // size_hint(rows), parts[0].row_length]
        traits = [f"products={sum(len(each.dot_products) for each in parts)}"]
    operands = walk(dot["b"] if dot else [parts[0].dot_products[0].inputs[1]])
    read = [each.buffer for each in operands if isinstance(each, Load)] or kernel.reads
    largest = max(read, key=lambda each: size_hint(each.nbytes))
    shape = "x".join(str(1 << round(math.log2(size_hint(each)))) for each in sizes)
    return " ".join([target.mma, type(kernel.payload).__name__, short_name(largest.dtype), *traits, shape])


@functools.cache
def _table() -> dict[str, str]:
    with TABLE.open(encoding="utf-8") as file:
        return {row["kind"]: row["schedule"] for row in csv.DictReader(file)}


def shipped(kernel: Kernel, target: Target, like: Any) -> Any | None:
    """A schedule of the class of `like`. It has yet to be adapted to this kernel."""
    knobs = dict(re.findall(r"(\w+)=(\S+)", _table().get(kind_of(kernel, target), "")))
    if not knobs or not knobs.keys() <= vars(like).keys():
        return None
    return type(like)(**{name: ast.literal_eval(value) for name, value in knobs.items()})
