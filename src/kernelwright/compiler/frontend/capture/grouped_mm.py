"""`_grouped_mm` runs in fp32 and fp16 too, but PyTorch's rule for its result's shape takes only bf16."""

from typing import Any
from unittest import mock

import torch
from torch import _meta_registrations as rules


def _in_bf16(x: torch.Tensor) -> torch.Tensor:
    """With rows as far apart in bytes."""
    strides = [each if each == 1 else each * x.itemsize // 2 for each in x.stride()]
    return x.new_empty_strided(x.shape, strides, dtype=torch.bfloat16)


def grouped_mm_as_in_eager() -> Any:
    plain: Any = rules._meta_grouped_mm_common

    def result(a: torch.Tensor, b: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if a.dtype not in (torch.float32, torch.float16) or not a.dtype == b.dtype == (
            kwargs.get("out_dtype") or a.dtype
        ):
            return plain(a, b, *args, **kwargs)
        plain(_in_bf16(a), _in_bf16(b), *args, **kwargs | {"out_dtype": None})  # for its other checks
        return rules._create_grouped_mm_output_tensor(a, b, kwargs.get("offs"), a.dtype)

    return mock.patch.object(rules, "_meta_grouped_mm_common", result)
