"""Pretrained models on a CPU: ours beside eager, torch.compile with frozen weights, and ONNX Runtime.

pip install transformers onnx onnxruntime onnxscript
python benchmarks/cpu_models.py [--only NAME ...]
"""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnxruntime
import torch
import transformers
from torch._inductor import config as inductor

import kernelwright
from kernelwright.core.policy import Policy
from kernelwright.referee.isolation.machine import Machine

ROUNDS, CALLS = 20, 3
Inputs = dict[str, torch.Tensor]
Side = Callable[[], torch.Tensor]


def tokens(batch: int) -> Inputs:
    ids = torch.randint(1000, 20000, (batch, 128))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


MODELS: dict[str, tuple[str, str, Callable[[], Inputs]]] = {
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM", lambda: tokens(1)),
    "all-MiniLM-L6-v2": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", lambda: tokens(8)),
    "ResNet-50": (
        "microsoft/resnet-50",
        "AutoModelForImageClassification",
        lambda: {"pixel_values": torch.randn(1, 3, 224, 224)},
    ),
}


def pretrained(name: str) -> tuple[torch.nn.Module, Inputs]:
    source, kind, inputs = MODELS[name]
    model = getattr(transformers, kind).from_pretrained(source, dtype=torch.float32).eval()
    model.config.use_cache = False
    torch.manual_seed(0)
    return model, inputs()


class Positional(torch.nn.Module):
    """A model as the ONNX exporter wants it."""

    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.model(**dict(zip(self.names, tensors, strict=True))).to_tuple()


def in_onnx_runtime(model: torch.nn.Module, inputs: Inputs, dynamo: bool) -> Side:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        file, wrapped = Path(folder) / "model.onnx", Positional(model, list(inputs)).eval()
        torch.onnx.export(
            wrapped, (*inputs.values(),), file, input_names=[*inputs], dynamo=dynamo, external_data=False, verbose=False
        )
        session = onnxruntime.InferenceSession(file, options)
    feed = {each.name: inputs[each.name].numpy() for each in session.get_inputs()}
    return lambda: torch.from_numpy(session.run(None, feed)[0])


def frozen(model: torch.nn.Module, inputs: Inputs) -> Side:
    compiled = torch.compile(model)
    with inductor.patch(freezing=True):
        compiled(**inputs)
    return lambda: compiled(**inputs)[0]


def wait_for_idle_threads() -> None:
    """Those of the last side spin for a while, and would take a core from the next."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.02)
        if time.process_time() - used < 0.001:
            return


def median_ms(sides: dict[str, Side]) -> dict[str, float]:
    taken: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(ROUNDS):
        for name in random.sample(list(sides), len(sides)):
            wait_for_idle_threads()
            sides[name]()
            for _ in range(CALLS):
                started = time.perf_counter()
                sides[name]()
                taken[name].append(time.perf_counter() - started)
    return {name: statistics.median(each) * 1e3 for name, each in taken.items()}


def compare(name: str, budget: float | None) -> list[str]:
    model, inputs = pretrained(name)
    started = time.monotonic()

    def progress(text: str) -> None:
        if not text.startswith(("Building", "Checking")) and not text.endswith("schedules"):
            print(f"{name}, {time.monotonic() - started:.0f} s: {text}", file=sys.stderr)

    fast = kernelwright.optimize(model, inputs, budget=budget, progress=progress)
    optimising_s = time.monotonic() - started
    progress(" ".join([fast.report.method + ".", *fast.report.notes]))
    with torch.no_grad():
        sides = {"ours": lambda: fast(**inputs)[0], "eager": lambda: model(**inputs)[0]}
        peak_memory = Machine(Policy(device="cpu")).peak_memory
        first, later, eager = (peak_memory(sides[each]) / 1e6 for each in ("ours", "ours", "eager"))
        sides["frozen"] = frozen(model, inputs)
        sides |= {f"onnx {dynamo}": in_onnx_runtime(model, inputs, dynamo) for dynamo in (False, True)}
        for side in sides.values():
            torch.testing.assert_close(side(), sides["eager"](), rtol=1e-3, atol=1e-3)
        ms = median_ms(sides)
    progress(str(ms))
    ms["onnx"] = min(ms["onnx False"], ms["onnx True"])  # whichever exporter's graph runs faster
    baselines = [f"{ms[each]:.1f} ({ms[each] / ms['ours']:.2f}x)" for each in ("eager", "frozen", "onnx")]
    title = f"{name}, {' x '.join(map(str, next(iter(inputs.values())).shape))}"
    memory = [f"{later:.1f} + {first - later:.0f}", f"{eager:.1f}"]
    return [title, f"{ms['ours']:.1f}", *baselines, f"{optimising_s:.0f}", *memory]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--budget", type=float, help="seconds of tuning, if not the default")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if os.environ.get("OMP_WAIT_POLICY"):
        print("OMP_WAIT_POLICY is set, which changes every side but ONNX Runtime.", file=sys.stderr)
    heads = ["Model", "Ours, ms", "Eager, ms", "Frozen `torch.compile`, ms", "ONNX Runtime, ms", "Optimising, s"]
    heads += ["Our peak + packed weights, MB", "Eager's peak, MB"]
    with tempfile.TemporaryDirectory() as cache:
        os.environ["KERNELWRIGHT_CACHE"] = cache  # so that nothing is remembered from an earlier run
        rows = [compare(name, options.budget) for name in options.only]
    for row in (heads, ["---"] * len(heads), *rows):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
