"""Helpers that are copied into generated Triton files. The package reads this file and never imports it."""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor


def _mended(compiled: Any) -> dict[str, str]:
    """Options that split packed 16-bit sums, whose constant ptxas 12.8 and 12.9 can drop (Triton issue 11581)."""
    import re

    from triton.runtime.cache import get_cache_manager

    halves = r"{ .reg .b16 %h<4>; mov.b32 {%h0, %h1}, \2; mov.b32 {%h2, %h3}, \3;"
    halves += r" add.s16 %h0, %h0, %h2; add.s16 %h1, %h1, %h3; mov.b32 \1, {%h0, %h1}; }"
    ptx, count = re.subn(r"add\.s16x2\s+(\S+), (\S+), (\S+);", halves, compiled.asm.get("ptx", ""))
    return {"ir_override": get_cache_manager(compiled.hash).put(ptx, "mended.ptx")} if count else {}


def _resident_programs(compiled: Any, device: int) -> int:
    """How many programs of a loaded kernel the GPU can hold at once."""
    import ctypes

    blocks, threads = ctypes.c_int(), 32 * compiled.metadata.num_warps
    function, shared = ctypes.c_void_p(compiled.function), ctypes.c_size_t(compiled.metadata.shared)
    occupancy = ctypes.CDLL("libcuda.so.1").cuOccupancyMaxActiveBlocksPerMultiprocessor
    torch.cuda.set_device(device)  # the driver needs a context, which a new thread lacks
    if status := occupancy(ctypes.byref(blocks), function, threads, shared):
        raise RuntimeError(f"cuOccupancyMaxActiveBlocksPerMultiprocessor failed with CUDA error {status}")
    return blocks.value * torch.cuda.get_device_properties(device).multi_processor_count


class _Launch:
    """Launches a kernel on a grid that is fixed, or a function of its last arguments.

    After the first call it skips Triton's argument analysis and hooks. A cooperative kernel loops over its programs,
    and gets as many blocks as can run at once, in multiples of `together`.
    """

    def __init__(self, programs: Any, together: int = 1, **options: Any) -> None:
        self.programs, self.sizes = programs, programs.__code__.co_argcount if callable(programs) else 0
        self.together = together
        self.options = {**options, "enable_fp_fusion": False}  # round each product, as PyTorch does
        self.launchers: dict[int, Any] = {}
        self.loaded: dict[int, Any] = {}
        self.builds: dict[tuple[int, str], tuple[dict[str, Any], int]] = {}

    def __call__(self, kernel: Any) -> Any:
        def build(*args: Any) -> tuple[dict[str, Any], int]:
            """Loads it on the current GPU, or raises. Gives its options, and its grid if it is cooperative."""
            compiled, device = kernel.warmup(*args, grid=(1,), **self.options), torch.cuda.current_device()
            if (key := (device, compiled.hash)) not in self.builds:
                options, grid = self.options | _mended(compiled), 0
                compiled = kernel.warmup(*args, grid=(1,), **options)
                compiled[1, 1, 1]
                if options.get("launch_cooperative_grid"):
                    grid = min(self.programs, _resident_programs(compiled, device) // self.together * self.together)
                self.builds[key], self.loaded[device] = (options, grid), compiled
            return self.builds[key]

        def launch(*args: Any) -> None:
            device, low_bits, plain = -1, 0, []
            for arg in args:
                if isinstance(arg, torch.Tensor):
                    device, arg = arg.get_device(), arg.data_ptr()
                    low_bits |= arg & 15
                plain.append(arg)
            programs = self.programs(*args[-self.sizes :]) if self.sizes else self.programs
            if not low_bits and device in self.launchers:
                run, function, metadata, grid = self.launchers[device]
                stream = torch._C._cuda_getCurrentRawStream(device)
                run(grid or programs, 1, 1, stream, function, metadata, None, None, None, *plain)
                return
            options, grid = build(*args) if device >= 0 else (self.options, 0)
            compiled = kernel[grid or programs, 1, 1](*args, **options)
            if not low_bits and device >= 0:  # it was built for aligned tensors, and suits only those
                self.launchers[device] = compiled.run, compiled.function, compiled.packed_metadata, grid

        vars(launch).update(
            kernel=kernel, options=self.options, together=self.together, build=build, loaded=self.loaded
        )
        return launch


def _with_descriptors(*forms: tuple[int, list[int], list[int], list[int]]) -> Any:
    """For bulk copies. Each form is an argument's position, its shape and strides, and the shape of a tile."""

    def aligned(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.data_ptr() % 16 == 0:
            return tensor
        reach = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.as_strided([reach], [1]).clone()

    def describe(args: Any) -> list[TensorDescriptor]:
        return [TensorDescriptor(aligned(args[at]), *form) for at, *form in forms]

    def decorate(launch: Any) -> Any:
        def call(*args: Any) -> None:
            if args[0].is_cuda:
                torch.cuda.set_device(args[0].device)  # a descriptor needs a context, which a new thread lacks
            launch(*args, *describe(args))

        vars(call).update(vars(launch), forms=forms, describe=describe)
        return call

    return decorate


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Rounded as `div_rn` would, without its branch, for a divisor that many quotients share."""
    scale = tl.where(tl.abs(b) > 2.0**32, 2.0**-64, tl.where(tl.abs(b) < 2.0**-32, 2.0**64, 1.0))
    a, b = a * scale, b * scale
    inverse = tl.div_rn(tl.full([], 1.0, tl.float32), b)
    rough = a * inverse
    better = tl.fma(tl.fma(rough, -b, a), inverse, rough)
    return tl.where(tl.abs(better) > 0, better, rough)


@triton.jit
def keep_larger(best: tl.tensor, at: tl.tensor, value: tl.tensor, position: tl.tensor) -> tl.tensor:
    """NaN beats any number, and the earlier position wins a tie."""
    earlier = position < at
    wins = (value > best) | ((value == best) & earlier) | ((value != value) & ((best == best) | earlier))
    return tl.where(wins, value, best), tl.where(wins, position, at)


@triton.jit
def keep_smaller(best: tl.tensor, at: tl.tensor, value: tl.tensor, position: tl.tensor) -> tl.tensor:
    """NaN beats any number, and the earlier position wins a tie."""
    earlier = position < at
    wins = (value < best) | ((value == best) & earlier) | ((value != value) & ((best == best) | earlier))
    return tl.where(wins, value, best), tl.where(wins, position, at)


@triton.jit
def as_record(pairs: tl.tensor, levels: tl.constexpr) -> tl.tensor:
    """Its last few dimensions, which nested joins have made, as one."""
    return tl.reshape(pairs, pairs.shape[:-levels] + [2**levels])  # noqa: RUF005


@triton.jit
def bisected(keys: tl.tensor, rank: tl.tensor, start: tl.constexpr, bits: tl.constexpr) -> tl.tensor:
    """The greatest number that no more than `rank` of a row's keys are below, a bit at a time."""
    found = tl.sum(keys * 0, -1, keep_dims=True) + start
    for done in range(bits):
        trial = found ^ (tl.full([], 1, tl.int32) << (bits - 1 - done))
        found = tl.where(tl.sum((keys < trial).to(tl.int32), -1, keep_dims=True) <= rank, trial, found)
    return found


@triton.jit
def key_at(keys: tl.tensor, rank: tl.tensor, low_bits: tl.constexpr) -> tl.tensor:
    """What a sort would put at `rank`. Of a 64-bit key's low half, only `low_bits` are in use."""
    if keys.dtype == tl.int32:
        key = bisected(keys, rank, -(2**31), 32)
    else:
        high = (keys >> 32).to(tl.int32)
        upper = bisected(high, rank, -(2**31), 32)
        left = rank - tl.sum((high < upper).to(tl.int32), -1, keep_dims=True)
        lower = bisected(tl.where(high == upper, keys.to(tl.int32), -1) & 0x7FFFFFFF, left, 0, low_bits)
        key = upper.to(tl.int64) << 32 | lower.to(tl.int64)
    return key


@triton.jit
def raised(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Triton's own fp32 `pow` misses 3 ** 5, so small whole powers are multiplied out."""
    square, whole = x.to(tl.float64), y.to(tl.int32) & 31
    product = tl.where((whole & 1) != 0, square, 1.0)
    for bit in tl.static_range(1, 5):
        square *= square
        product = tl.where((whole >> bit & 1) != 0, product * square, product)
    return tl.where(whole == y, product.to(tl.float32), libdevice.pow(x, y))


@triton.jit
def from_e4m3(byte: tl.tensor) -> tl.tensor:
    if tl.target_info.cuda_capability_geq(8, 9):
        number = byte.to(tl.int32).to(tl.uint8).to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        size = byte.to(tl.int32) & 127
        number = tl.where(size < 8, size.to(tl.float32) * 2.0**-9, ((size + 960) << 20).to(tl.float32, bitcast=True))
        number = tl.where(size == 127, float("nan"), number) * tl.where(byte < 128, 1.0, -1.0)
    return number


@triton.jit
def to_e4m3(x: tl.tensor) -> tl.tensor:
    """The code of the nearest finite number. The anchor's last place is the format's, so adding it rounds."""
    if tl.target_info.cuda_capability_geq(8, 9):
        code = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True).to(tl.int32)
    else:
        finite = tl.where(tl.abs(x) < 448.0, tl.abs(x), 448.0)
        power = tl.maximum(finite.to(tl.int32, bitcast=True) >> 23, 121)
        anchor = (power + 20) << 23
        steps = (finite + anchor.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - anchor
        code = tl.where(x == x, steps + ((power - 121) << 3), 127) | (x.to(tl.int32, bitcast=True) >> 24 & 128)
    return code


@triton.jit
def binade(x: tl.tensor) -> tl.tensor:
    """The power of two at or below x."""
    return (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def round_tf32(x: tl.tensor) -> tl.tensor:
    """To nearest, as cuDNN does. Tensor cores alone would truncate."""
    return tl.where(x == x, ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True), x)


@triton.jit
def high_and_low(x: tl.tensor) -> tl.tensor:
    high = x.to(tl.float16)
    return high, (x - high.to(tl.float32)).to(tl.float16)


@triton.jit
def halves(x: tl.tensor) -> tl.tensor:
    """Each row as (high + low) * unit. Nothing vanishes, so that a loss shows as a tiny sum."""
    exponent = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True).to(tl.int32, bitcast=True) >> 23, 15) - 14
    scaled = x * ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    high, low = high_and_low(tl.where((tl.abs(scaled) < 2.0**-24) & (x != 0), 2.0**-24, scaled))
    return high, low, (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def is_tiny(sums: tl.tensor, least: tl.constexpr) -> tl.tensor:
    return (tl.abs(sums) < least) & (sums != 0)


@triton.jit
def weak_lines(sums: tl.tensor, least: tl.constexpr, results: tl.tensor) -> tl.tensor:
    """Not zero if a whole row or column of sums is tiny, or a result is not finite."""
    rows, columns = tl.max(tl.abs(sums), 1), tl.max(tl.abs(sums), 0)
    weak_rows = tl.sum(tl.where(rows < least, rows, 0) + tl.sum(results * 0, 1))
    return weak_rows + tl.sum(tl.where(columns < least, columns, 0))


@triton.jit
def weak_pairs(sums: tl.tensor, least: tl.constexpr, results: tl.tensor) -> tl.tensor:
    """Not zero if two sums are tiny (one may be by chance), or a result is not finite."""
    count = tl.sum(tl.sum(tl.where(is_tiny(sums, least), 1.0, results * 0), 1))
    return tl.where(count == 1, 0.0, count)
