"""What TMA, a persistent grid and warp specialisation give the loop that the compiler prints for a matmul.

Both operands are 16-bit, with the depth innermost. With two parts they are `split`'s high and low halves.

python benchmarks/hopper_features.py
"""

import itertools
import multiprocessing
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
import triton
import triton.language as tl
from triton.testing import do_bench
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelwright.toolchain.device import exclusive

PATIENCE_S = 4
SHAPES = [(4096, 4096, 4096), (1024, 8192, 8192), (25088, 768, 192)]
TILES = {
    1: [(128, 256, 64, 8, 3), (128, 256, 64, 4, 3), (128, 128, 64, 4, 3)],
    2: [(128, 128, 64, 8, 3), (128, 128, 32, 8, 4), (128, 128, 32, 4, 4)],
}
"""By parts: rows, columns, depth, warps and stages. Triton specialises only kernels of four warps."""
FEATURES = ["", "persistent", "tma", "tma persistent", "tma specialised", "tma persistent specialised"]


@triton.jit
def fetch(source, first, start, K: tl.constexpr, LINES: tl.constexpr, DEPTH: tl.constexpr, TMA: tl.constexpr):
    if TMA:
        return source.load([first, start])
    else:
        return tl.load(source + (first + tl.arange(0, LINES)[:, None]) * K + start + tl.arange(0, DEPTH)[None, :])


@triton.jit
def product(
    a, a_low, b, b_low, out, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PARTS: tl.constexpr,
    TMA: tl.constexpr, PROGRAMS: tl.constexpr, SPECIALISED: tl.constexpr,
):  # fmt: skip
    ACROSS: tl.constexpr = N // COLUMNS
    TILES: tl.constexpr = M // ROWS * ACROSS
    LOOPS: tl.constexpr = PROGRAMS < TILES
    first, end = (tl.program_id(0), TILES) if LOOPS else (0, 1)
    for turn in tl.range(
        first, end, PROGRAMS, flatten=LOOPS and not SPECIALISED, warp_specialize=LOOPS and SPECIALISED
    ):
        tile = turn if LOOPS else tl.program_id(0)
        band = tile // (8 * ACROSS) * 8
        band_rows, within = tl.minimum(M // ROWS - band, 8), tile % (8 * ACROSS)
        row, column = (band + within % band_rows) * ROWS, within // band_rows * COLUMNS
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in tl.range(0, K, DEPTH, warp_specialize=SPECIALISED and not LOOPS):
            left, right = fetch(a, row, start, K, ROWS, DEPTH, TMA), fetch(b, column, start, K, COLUMNS, DEPTH, TMA).T
            if PARTS == 1:
                total = tl.dot(left, right, total)
            else:
                left_low = fetch(a_low, row, start, K, ROWS, DEPTH, TMA)
                right_low = fetch(b_low, column, start, K, COLUMNS, DEPTH, TMA).T
                total = tl.fma(tl.dot(left, right, tl.dot(left, right_low, tl.dot(left_low, right))), 1.0, total)
        tl.store(out + (row + tl.arange(0, ROWS)[:, None]) * N + column + tl.arange(0, COLUMNS)[None, :], total)


def prepared(shape, parts, features, tile, operands, out):
    """A function that runs it, or None if it does not build."""
    (rows, columns, depth, warps, stages), tma = tile, "tma" in features
    programs = shape[0] // rows * (shape[1] // columns)
    if "persistent" in features:
        programs = min(programs, torch.cuda.get_device_properties().multi_processor_count)
    if tma:
        blocks = zip(operands, (rows, rows, columns, columns), strict=True)
        operands = [TensorDescriptor.from_tensor(each, [lines, depth]) for each, lines in blocks]
    arguments = (*operands, out, *shape, rows, columns, depth, parts, tma, programs, "specialised" in features)
    try:
        product.warmup(*arguments, grid=(1,), num_warps=warps, num_stages=stages)[1, 1, 1]
    except Exception:
        return None
    return lambda: product[programs,](*arguments, num_warps=warps, num_stages=stages)


def compare(features):
    """In a process of its own, which an alarm ends if a kernel hangs."""
    cases = []
    for shape, parts in itertools.product(SHAPES, TILES):
        operands = [torch.randn(n, shape[2], device="cuda").half() for n in shape[:2] for _ in "hl"]
        out = torch.empty(shape[:2], device="cuda", dtype=torch.half if parts == 1 else torch.float)
        tiles = [tile for tile in TILES[parts] if "specialised" not in features or tile[3] == 4]
        with ThreadPoolExecutor() as pool:
            runs = pool.map(partial(prepared, shape, parts, features, operands=operands, out=out), tiles)
        cases.append((shape, parts, operands, out, list(filter(None, runs))))
    with exclusive("cuda:0"):
        for shape, parts, (a, a_low, b, b_low), out, runs in cases:
            truth = sum((x @ y.T).float() for x, y in [(a, b), (a, b_low), (a_low, b)][: 2 * parts - 1])
            signal.alarm(PATIENCE_S)
            times = []
            for run in runs:
                out.zero_(), run()
                assert (out - truth).abs().max() < 0.01 * truth.abs().max()
                times.append(do_bench(run, 5, 20, return_mode="median"))
            signal.alarm(0)
            ours = f"{min(times):.4f} ms" if times else "does not build"
            library = do_bench(partial(torch.matmul, a, b.T), 5, 20, return_mode="median")
            print(f"{features or 'plain'}, {shape}, {parts} part(s): {ours}; cuBLAS, one {library:.4f} ms", flush=True)


if __name__ == "__main__":
    workers = {each: multiprocessing.get_context("spawn").Process(target=compare, args=(each,)) for each in FEATURES}
    for worker in workers.values():
        worker.start()
    for features, worker in workers.items():
        worker.join()
        if worker.exitcode:
            print(f"{features or 'plain'}: {'hung' if worker.exitcode == -signal.SIGALRM else 'failed'}")
