"""Makes Triton's interpreter a fair stand-in for a GPU, and a stricter one: no access may leave its tensor."""

import dataclasses

import numpy
import torch


def _fast_quotient(a, b):
    """Denormals count as zero."""
    tiny = torch.finfo(torch.float32).tiny
    return (quotient := a / (b * (b.abs() >= tiny))) * (quotient.abs() >= tiny)


class InterpretedLibdevice:
    """Triton's interpreter has no libdevice, so torch stands in for it."""

    def __getattr__(self, name):
        import triton.language as tl
        from triton.runtime.interpreter import TensorHandle

        def call(*args):
            arrays = numpy.broadcast_arrays(*(arg.handle.data for arg in args))
            function = (
                _fast_quotient if name == "fast_dividef" else getattr(torch, {"nearbyint": "round"}.get(name, name))
            )
            result = function(*(torch.tensor(array) for array in arrays))
            like = max(args, key=lambda arg: (arg.handle.data.size, len(arg.shape)))
            kind = tl.block_type(like.dtype, list(result.shape)) if like.shape else like.dtype
            return tl.tensor(TensorHandle(result.numpy(), like.dtype), kind)

        return call


def _mend_interpreter():
    """It labels the result of a scalar comparison with the operands' type, and then broadcasts it as that."""
    import triton.language as tl
    from triton.runtime import interpreter

    from kernelwright.toolchain.triton_interpreter import _widened

    plain = interpreter.InterpreterBuilder.binary_op

    def binary_op(builder, left, right, op):
        result = plain(builder, left, right, op)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    def fma(builder, x, y, z):
        """It would round the product too."""
        return interpreter.TensorHandle(
            (x.data.astype(numpy.float64) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar
        )

    def dot(builder, a, b, *rest, plain=interpreter.InterpreterBuilder.create_dot):
        return plain(builder, _widened(a), _widened(b), *rest)

    interpreter.InterpreterBuilder.create_dot = dot
    builder = interpreter.interpreter_builder  # it would skip device_assert
    builder.options = dataclasses.replace(builder.options, debug=True, sanitize_overflow=False)
    interpreter.InterpreterBuilder.binary_op, interpreter.InterpreterBuilder.create_fma = binary_op, fma


def _reduce_by_halves():
    """The interpreter calls a combining function once for each element. A tree of whole tiles is far quicker."""
    from triton.runtime.interpreter import ReduceOps

    def by_halves(reduction, tiles):
        axis = reduction.axis
        while tiles[0].handle.data.shape[axis] > 1:
            halves = [[reduction.to_tensor(x, t.dtype) for x in numpy.split(t.handle.data, 2, axis)] for t in tiles]
            joined = reduction.combine_fn.fn(*(half[at] for at in (0, 1) for half in halves))
            tiles = joined if isinstance(joined, tuple) else (joined,)
        results = (tile.handle.data if reduction.keep_dims else tile.handle.data.squeeze(axis) for tile in tiles)
        return [reduction.to_tensor(data, tile.dtype) for data, tile in zip(results, tiles, strict=True)]

    ReduceOps.generic_reduce = by_halves


BY_ADDRESS = []
"""Tensors that a kernel may reach through a table of addresses."""


def _check_bounds():
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder
    from triton.tools.tensor_descriptor import TensorDescriptor

    spans, to_host = [], GridExecutor._init_args_hst

    def noting_spans(executor, args, kwargs):
        args, kwargs = to_host(executor, args, kwargs)
        tensors = (each.base if isinstance(each, TensorDescriptor) else each for each in args)
        spans[:] = [_span(each) for each in (*tensors, *BY_ADDRESS) if isinstance(each, torch.Tensor)]
        return args, kwargs

    def checked(access, mask_at):
        def call(builder, pointers, *rest, **named):
            used = pointers.data[numpy.broadcast_to(rest[mask_at].data, pointers.data.shape).astype(bool)]
            if used.size:
                low, high = int(used.min()), int(used.max())
                assert any(start <= low and high < end for start, end in spans), "an access is out of bounds"
            return access(builder, pointers, *rest, **named)

        return call

    GridExecutor._init_args_hst = noting_spans
    InterpreterBuilder.create_masked_load = checked(InterpreterBuilder.create_masked_load, 0)
    InterpreterBuilder.create_masked_store = checked(InterpreterBuilder.create_masked_store, 1)


def _span(tensor):
    reach = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + reach * tensor.element_size()


def install():
    """Call it once TRITON_INTERPRET is set."""
    _mend_interpreter()
    _reduce_by_halves()
    _check_bounds()
