"""The results of GPU runs of `workloads`, beside the specialised libraries that are installed.

pip install liger-kernel cut-cross-entropy fla-core
python benchmarks/workload_libraries.py RUN [RUN ...]

Each library gets its own layouts and packed weights beforehand, and must agree with the reference. Times are the
device's alone, from a flushed L2 cache. The tasks warm up at the same time, and are then timed in turn.
"""

import json
import multiprocessing
import runpy
import statistics
import sys
import warnings
from collections.abc import Callable
from multiprocessing.synchronize import Barrier, Lock
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Call = Callable[[], Tensor]
Library = Callable[..., Call]
"""Of the task's names, its module and its inputs."""
ROUNDS, HEAD_START_CYCLES, FLUSH_BYTES, TOLERANCE = 15, 2_000_000, 128 << 20, 0.05


def flex(shown: Callable[[Tensor, Tensor], Tensor], q: Tensor, k: Tensor, v: Tensor) -> Call:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    blocks = create_block_mask(lambda b, h, i, j: shown(i, j), None, None, q.shape[2], k.shape[2], device=q.device)
    compiled = torch.compile(flex_attention, dynamic=False)
    return lambda: compiled(q, k, v, block_mask=blocks)


def is_near(i: Tensor, j: Tensor, size: int, window: int) -> Tensor:
    return (j - i.clamp(window // 2, size - 1 - window // 2)).abs() <= window // 2


def flex_1d(task: dict[str, Any], model: Any, *inputs: Tensor) -> Call:
    length, window = task["length"], task["window"]
    return flex(lambda i, j: is_near(i, j, length, window), *inputs)


def flex_2d(task: dict[str, Any], model: Any, *inputs: Tensor) -> Call:
    height, width, window = task["height"], task["width"], task["window"]
    return flex(
        lambda i, j: is_near(i // width, j // width, height, window) & is_near(i % width, j % width, width, window),
        *inputs,
    )


def flex_blocks(task: dict[str, Any], model: Any, q: Tensor, k: Tensor, v: Tensor, layout: Tensor) -> Call:
    block = task["block"]
    return flex(lambda i, j: layout[i // block, j // block], q, k, v)


def dense(task: dict[str, Any], model: Any, x: Tensor) -> Call:
    weight = model(torch.eye(x.shape[1], dtype=x.dtype, device=x.device)).T.contiguous()
    return lambda: F.linear(x, weight)


def torch_int4(task: dict[str, Any], model: Any, x: Tensor) -> Call:
    pairs, group = model.words.view(torch.uint8), task["group"]
    packed = torch._convert_weight_to_int4pack(pairs << 4 | pairs >> 4, 8)
    scales = torch.cat([model.scale, model.offset + 8 * model.scale], -1).transpose(0, 1).contiguous()
    return lambda: torch._weight_int4pack_mm(x, packed, group, scales)


def cudnn_lstm(task: dict[str, Any], model: Any, gates: Tensor) -> Call:
    """In fp16. It has no heads, so its matrix holds the zeros, and the given gates pass through an identity."""
    steps, heads, batch, _ = gates.shape
    width, order = heads * task["head_dim"], [1, 0, 2, 3]
    lstm = torch.nn.LSTM(4 * width, width, bias=False, device=gates.device, dtype=torch.float16).eval()
    lstm.weight_ih_l0.copy_(torch.eye(4 * width))
    lstm.weight_hh_l0.copy_(torch.cat([torch.block_diag(*model.recurrent.chunk(4, -1)[at].mT) for at in order]))
    given = gates.unflatten(-1, (4, -1))[:, :, :, order].permute(0, 2, 3, 1, 4).flatten(2).half()
    return lambda: lstm(given)[0].view(steps, batch, heads, -1).transpose(1, 2)


def liger(task: dict[str, Any], model: Any, hidden: Tensor, target: Tensor) -> Call:
    from liger_kernel.transformers.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyLoss

    loss, weight = LigerFusedLinearCrossEntropyLoss(reduction="none"), model.head.weight.detach()
    return lambda: loss(weight, hidden, target)


def cut_cross_entropy(task: dict[str, Any], model: Any, hidden: Tensor, target: Tensor) -> Call:
    from cut_cross_entropy import linear_cross_entropy

    return lambda: linear_cross_entropy(hidden, model.head.weight, target, reduction="none")


def fla_mlstm(task: dict[str, Any], model: Any, *inputs: Tensor) -> Call:
    from fla.ops.simple_gla import chunk_simple_gla

    q, k, v, write, keep = (each.transpose(1, 2).contiguous() for each in inputs)
    return lambda: chunk_simple_gla(q, k * write.sigmoid()[..., None], v, F.logsigmoid(keep.float()))[0].transpose(1, 2)


def fla_mamba2(task: dict[str, Any], model: Any, *inputs: Tensor) -> Call:
    from fla.ops.simple_gla import chunk_simple_gla

    x, step, b, c = (
        e.expand(inputs[0].shape[:2] + e.shape[2:]).flatten(2, 3).transpose(1, 2).contiguous() for e in inputs
    )
    return lambda: chunk_simple_gla(c, b, x, -F.softplus(step.float()), scale=1.0)[0].transpose(1, 2)


LIBRARIES: dict[str, dict[str, Library]] = {
    "streamed/linear_cross_entropy": {"Liger": liger, "cut-cross-entropy": cut_cross_entropy},
    "attention/neighbourhood_1d": {"FlexAttention": flex_1d},
    "attention/neighbourhood_2d": {"FlexAttention": flex_2d},
    "attention/block_sparse": {"FlexAttention": flex_blocks},
    "quantised/matmul_int4": {"bf16 matmul": dense, "torch's 4-bit matmul": torch_int4},
    **{f"quantised/matmul_int{bits}": {"bf16 matmul": dense} for bits in (3, 5, 6)},
    "sequence/lstm_heads": {"cuDNN": cudnn_lstm},
    "sequence/mlstm": {"flash-linear-attention": fla_mlstm},
    "sequence/mamba2": {"flash-linear-attention": fla_mamba2},
}


def sides_of(name: str, folder: Path) -> dict[str, Call]:
    """Each has run once."""
    task, policy = (
        runpy.run_path(str(folder / "model_new.py")),
        json.loads((folder / "report.json").read_text())["policy"],
    )
    dtype = getattr(torch, policy["dtype"] or "float32")
    with torch.device(policy["device"]):
        model, ours = (
            task[each](*task.get("get_init_inputs", list)()).to(dtype).eval() for each in ("Model", "ModelNew")
        )
        inputs = [each.to(dtype) if each.is_floating_point() else each for each in task["get_inputs"]()]
    ours.load_state_dict(model.state_dict())
    expected, sides = model(*inputs).float(), {}
    for title, library in {"ours": lambda *_: lambda: ours(*inputs), **LIBRARIES[name]}.items():
        try:
            side = library(task, model, *inputs)
            error = (side().reshape(expected.shape) - expected).norm() / expected.norm()
            if not error < TOLERANCE:
                raise ValueError(f"it is off by {error:.2g}")
            sides[title] = side
        except Exception as failure:
            print(f"{name}: {title} is left out: {failure!r:.400}", file=sys.stderr, flush=True)
    return sides


def median_ms(sides: dict[str, Call]) -> dict[str, float]:
    flush, taken = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device="cuda"), {name: list[float]() for name in sides}
    for _ in range(ROUNDS):
        for name, side in sides.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            flush.zero_()
            torch.cuda._sleep(HEAD_START_CYCLES)
            start.record()
            side()
            end.record()
            end.synchronize()
            taken[name].append(start.elapsed_time(end))
    return {name: statistics.median(each) for name, each in taken.items()}


def compare(name: str, folder: Path, all_warm: Barrier, turn: Lock) -> None:
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    try:
        sides = sides_of(name, folder)
        torch.cuda.synchronize()
    finally:
        all_warm.wait()
    with turn:
        print(name, *(f"{title} {ms:.3g} ms" for title, ms in median_ms(sides).items()), sep=", ", flush=True)


if __name__ == "__main__":
    places = ((name, Path(run) / "tasks" / name) for run in sys.argv[1:] for name in LIBRARIES)
    folders = {name: folder for name, folder in places if (folder / "report.json").exists()}
    if not folders:
        sys.exit(__doc__)
    context = multiprocessing.get_context("fork")
    shared = context.Barrier(len(folders)), context.Lock()
    workers = [context.Process(target=compare, args=(*each, *shared)) for each in folders.items()]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
