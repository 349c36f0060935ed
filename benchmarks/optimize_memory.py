"""How do `optimize`'s peak memory and its time grow with the model? Counts all of its processes.

python benchmarks/optimize_memory.py [--layers 4 40] [--width 1024] [--device cpu] [--timing] [--stages]

Memory is the sum of the processes' proportional set sizes, so a shared page counts once. On a GPU it is all that the
device has in use, so run nothing else there, and the weights are in bfloat16. The model itself is included.
"""

import argparse
import threading
import time
from contextlib import suppress

import psutil
import torch
from torch import nn

import kernelwright

INTERVAL_S = 0.05


class Peaks:
    """For each stage of the work, the MiB of each process when their sum was greatest."""

    def __init__(self, device: str) -> None:
        self._device = device
        self.by_stage: dict[str, list[float]] = {}
        self._stage, self._done = "Starting", threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def enter(self, stage: str) -> None:
        self._stage = stage

    def stop(self) -> float:
        self._done.set()
        self._thread.join()
        return max(map(sum, self.by_stage.values()))

    def _watch(self) -> None:
        while not self._done.wait(INTERVAL_S):
            stage, sizes = self._stage, self._sizes()
            self.by_stage[stage] = max(self.by_stage.get(stage, []), sizes, key=sum)

    def _sizes(self) -> list[float]:
        if self._device != "cpu":
            free, total = torch.cuda.mem_get_info(self._device)
            return [(total - free) / 2**20]
        sizes = []
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            with suppress(psutil.Error):
                sizes.append(process.memory_full_info().pss / 2**20)
        return sizes


def measure(layers: int, options: argparse.Namespace) -> tuple[float, float]:
    """The weights and the peak, in MiB."""
    width, device = options.width, options.device
    kind = {"device": device, "dtype": torch.float32 if device == "cpu" else torch.bfloat16}
    blocks = ((nn.Linear(width, width, **kind), nn.LayerNorm(width, **kind)) for _ in range(layers))
    model, x = nn.Sequential(*(part for block in blocks for part in block)).eval(), torch.randn(8, width, **kind)
    weights = sum(each.nbytes for each in model.parameters()) / 2**20
    peaks, started = Peaks(device), time.monotonic()
    fast = kernelwright.optimize(model, x, budget=0, timing=options.timing, baselines=("eager",), progress=peaks.enter)
    seconds, peak = time.monotonic() - started, peaks.stop()
    print(f"{layers} layers, {weights:.0f} MiB of weights: peak {peak:.0f} MiB, {seconds:.0f} s ({fast.report.method})")
    for stage, sizes in peaks.by_stage.items() if options.stages else ():
        print(f"  {sum(sizes):6.0f} = {' + '.join(f'{size:.0f}' for size in sizes):60} {stage}")
    return weights, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs=2, default=(4, 40))
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--device", default="cpu", help="cpu or cuda:N")
    parser.add_argument("--timing", action="store_true", help="time the result against eager too")
    parser.add_argument("--stages", action="store_true", help="show each stage's peak by process, parents first")
    options = parser.parse_args()
    (few, low), (many, high) = (measure(layers, options) for layers in options.layers)
    print(f"{(high - low) / (many - few):.1f} bytes for each further byte of weights")


if __name__ == "__main__":
    main()
