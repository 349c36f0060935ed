"""Whether a result is rounded to 16 bits before any arithmetic sees it."""

from collections.abc import Mapping

import torch

from kernelwright.compiler.ir.graph import Assemble, Gather, Map, Node, Reindex


def is_rounded(node: Node, readers: Mapping[Node, set[Node | None]], dtype: torch.dtype) -> bool:
    """Whether its elements are only moved about before they are converted to `dtype`."""

    def rounds(reader: Node | None) -> bool:
        if isinstance(reader, Map) and reader.op in ("copy", "cast") and reader.dtype == dtype:
            return True
        moves = isinstance(reader, Reindex | Gather | Assemble) or getattr(reader, "op", "") in ("copy", "where")
        return reader is not None and moves and is_rounded(reader, readers, dtype)

    return node.dtype == dtype or all(map(rounds, readers[node]))
