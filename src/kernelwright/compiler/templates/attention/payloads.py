"""What an attention kernel does between its two GEMMs."""

from dataclasses import dataclass
from typing import ClassVar

from kernelwright.compiler.ir.contractions import Softmax
from kernelwright.compiler.ir.index import Axis
from kernelwright.compiler.ir.tiling import Payload
from kernelwright.compiler.ir.values import Dot, Score


@dataclass(frozen=True)
class Flash(Payload):
    """A is not stored: it is `logit`, a function of query times keys. B holds the values."""

    roles: ClassVar[tuple[str, ...]] = (
        *("query", "keys", "key_scale", "exact_keys", "logit", "logit_unmasked", "hidden", "holes"),
        *("sink", "b", "b_scale", "exact_b", "query_rows", "key_rows", "value_rows", "first", "slots"),
        *("second_query", "second_keys"),
    )
    nouns: ClassVar[dict[str, str]] = {"b": "values", "b_scale": "value_scale"}
    softmax: Softmax
    weight_parts: int = 1
    """The 16-bit numbers that each weight is cut into, for fp32 sums of 16-bit values."""


def is_second(score: Score) -> bool:
    """Whether it is of `second_query` and `second_keys`."""
    return len(score.at) > 3 and score.at[0].constant == 1


def second_features(dot: Dot) -> Axis | None:
    return next((axis for load in dot["second_keys"] for axis in load.axes if axis.name == "e"), None)


class Decoding(Flash):
    """Each row is the one query of a head, and the rows of a batch share their keys."""


class BlockSparse(Flash):
    """It skips the blocks of keys in the tables of `block_sparse.py`."""

    roles = (*Flash.roles, "skipped", "gap")
