"""A helper that is copied into generated files."""

from typing import Any

import torch


class _Opaque:
    """The kernels as one op, which torch.compile calls without looking inside."""

    def __init__(self, run: Any, forms: Any, tensors: int) -> None:
        self.run, self.forms, self.tensors = run, forms, tensors
        self.library = torch.library.Library(f"kernelwright_{id(self):x}", "FRAGMENT")
        self.library.define("run(Tensor[] tensors, SymInt[] sizes) -> Tensor[]", tags=[torch.Tag.needs_exact_strides])
        self.library.impl("run", self.real, "CompositeExplicitAutograd")
        self.library.impl("run", self.empty, "Meta")
        self.op = getattr(torch.ops, self.library.ns).run.default

    def __call__(self, operands: Any) -> Any:
        return self.op(list(operands[: self.tensors]), list(operands[self.tensors :]))

    def empty(self, tensors: Any, sizes: Any) -> Any:
        return [tensors[0].new_empty_strided(*form[:2], dtype=form[2]) for form in self.forms(*sizes)]

    def real(self, tensors: Any, sizes: Any) -> Any:
        """Each result must have its own memory, laid out as promised."""
        results, seen = [], set()
        for result, (shape, strides, _) in zip(self.run(*tensors, *sizes), self.forms(*sizes), strict=True):
            is_own = not result.storage_offset() and result.data_ptr() not in seen and result.stride() == strides
            seen.add(result.data_ptr())
            results.append(result if is_own else result.new_empty_strided(shape, strides).copy_(result))
        return results
