"""Deep copies of what a live task holds."""

import pytest
import torch

from kernelwright.referee.calls.sparse import LAYOUTS, parts_of
from kernelwright.tasks.copying import deep_copy


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("kind", [torch.Tensor.detach, torch.nn.Parameter])
def test_a_sparse_tensor_is_copied_once_into_memory_of_its_own(layout, kind):
    dense = torch.arange(16.0).view(4, 4).triu()
    blocks = (2, 2) if layout in (torch.sparse_bsr, torch.sparse_bsc) else None
    original = kind(dense.to_sparse(layout=layout, blocksize=blocks))
    first, second, whole, row = deep_copy([original, original, dense, dense[1]])
    assert first is second
    assert (type(first), first.layout, first.requires_grad) == (type(original), layout, original.requires_grad)
    parts_of(original.detach())[-1].zero_()
    assert torch.equal(first.detach().to_dense(), dense)
    assert row.data_ptr() == whole[1].data_ptr() != dense[1].data_ptr()
