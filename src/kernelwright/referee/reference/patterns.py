"""What the wrong elements of an output have in common, which is often the way to the fault."""

import torch
from torch import Tensor

LEAST_TILE = 4
LEAST_EVIDENCE = 3
"""With fewer wrong elements, any pattern in their places may be chance."""


def in_common(wrong: Tensor, shape: torch.Size, ours: Tensor, right: Tensor) -> str:
    """A sentence, or nothing. `wrong` holds flat positions, and the last two hold the values there."""
    found = [*_of_values(ours, right)]
    if len(wrong) < shape.numel():
        indices, rest = [], wrong
        for extent in reversed(shape):  # torch.unravel_index imports SymPy
            indices.append(rest % extent)
            rest = rest // extent
        for dim, (index, extent) in enumerate(zip(reversed(indices), shape, strict=True)):
            if place := _of_places(index.unique(), extent, len(wrong)):
                found.append(f"{place} of dimension {dim}")
        if not found and len(shape) > 1 and (place := _of_places(wrong, shape.numel(), len(wrong))):
            found.append(f"{place} of the flattened output")
    return f"{'It is' if len(wrong) == 1 else 'They are all'} {', and '.join(found)}" if found else ""


def _of_values(ours: Tensor, right: Tensor) -> list[str]:
    if len(ours) < 2:
        return []
    kinds = {
        "NaN": ours.isnan(),
        "infinite": ours.isinf(),
        "where NaN is right": right.isnan(),
        "where an infinity is right": right.isinf(),
        "zero": ours == 0,
        "NaN or infinite": ~ours.isfinite(),
        "where zero is right": right == 0,
        f"equal to {float(ours[0]):.6g}, as unwritten memory may be": ours == ours[0],
        "of the wrong sign": torch.isclose(ours, -right, rtol=1e-2, atol=0),
    }
    ratios = ours / right
    if len(ours) >= LEAST_EVIDENCE and (ratio := float(ratios.median())) != 1:
        kinds[f"{ratio:.6g} times the right value"] = (ratios - ratio).abs() <= 0.02 * min(abs(ratio - 1), abs(ratio))
    return [kind for kind, holds in kinds.items() if holds.all()][:1]


def _of_places(taken: Tensor, extent: int, count: int) -> str:
    """`taken` holds the distinct indices along one dimension, in order."""
    first, last = int(taken[0]), int(taken[-1])
    if len(taken) == extent or (count < LEAST_EVIDENCE and (first != last or last != extent - 1)):
        return ""
    if first == last:
        return "at the last index" if last == extent - 1 else f"at index {first}"
    is_dense = 2 * len(taken) > last - first + 1
    tile = first & -first
    if is_dense and tile >= LEAST_TILE and last == extent - 1 and extent - first < tile:
        least = 1 << (extent - first).bit_length()
        sizes = f"{tile}" if least >= tile else f"{least} to {tile}"
        return f"in the last, partial tile (for tiles of {sizes}), indices {first} to {last}"
    steps = (taken - first).diff().unique()
    if len(taken) >= LEAST_EVIDENCE and len(steps) == 1 and (step := int(steps[0])) > 1:
        return f"at indices {first}, {first + step}, ... {last}"
    if len(taken) == last - first + 1:
        return f"at indices {first} to {last}"
    return ""
