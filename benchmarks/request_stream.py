"""sentence-transformers' `encode` on a CPU, over a stream of requests: ours, eager, torch.compile and ONNX Runtime.

pip install sentence-transformers onnx onnxruntime onnxscript
python benchmarks/request_stream.py [--budget SECONDS]
"""

import argparse
import copy
import os
import random
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import onnxruntime
import sentence_transformers
import torch
from cpu_models import Positional, wait_for_idle_threads
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

import kernelwright

NAME, REQUESTS, ROUNDS = "sentence-transformers/all-MiniLM-L6-v2", 40, 5
INPUTS = ["input_ids", "token_type_ids", "attention_mask"]
WORDS = "the a kernel model runs fast on small large batches of text with and without padding because memory is slow"


def requests(count: int, seed: int) -> list[list[str]]:
    """Mostly few sentences, whose lengths are log-normal round 20 words."""
    draw = random.Random(seed)

    def sentence() -> str:
        return " ".join(draw.choices(WORDS.split(), k=min(200, 2 + int(draw.lognormvariate(3, 0.7)))))

    return [[sentence() for _ in range(draw.choice([1, 1, 1, 2, 4, 8, 16, 32]))] for _ in range(count)]


def with_onnx_runtime(model: Any, dynamo: bool) -> Any:
    """The same tokeniser and pooling, round a session."""
    model, options = copy.deepcopy(model), onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = torch.get_num_threads()
    batch = model.tokenizer(["one two three", "four"], padding=True, return_tensors="pt")
    sizes = {0: "batch", 1: "length"}
    dims = (
        {"dynamic_shapes": (tuple(sizes for _ in INPUTS),)}
        if dynamo
        else {"dynamic_axes": dict.fromkeys(INPUTS, sizes)}
    )
    with tempfile.TemporaryDirectory() as folder:
        file, wrapped = Path(folder) / "model.onnx", Positional(model[0].auto_model, INPUTS).eval()
        settings = {"input_names": INPUTS, "dynamo": dynamo, "external_data": False, "verbose": False, **dims}
        torch.onnx.export(wrapped, tuple(batch[each] for each in INPUTS), file, **settings)
        session = onnxruntime.InferenceSession(file, options)

    def forward(input_ids: Any, token_type_ids: Any, attention_mask: Any, **_: Any) -> Any:
        feed = dict(zip(INPUTS, (each.numpy() for each in (input_ids, token_type_ids, attention_mask)), strict=True))
        return BaseModelOutputWithPoolingAndCrossAttentions(torch.from_numpy(session.run(None, feed)[0]))

    model[0].auto_model.forward = forward
    return model


def with_torch_compile(model: Any) -> Any:
    model = copy.deepcopy(model)
    model[0].auto_model.forward = torch.compile(model[0].auto_model.forward, dynamic=True)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--budget", type=float, help="seconds of tuning, if not the default")
    budget = parser.parse_args().budget
    warnings.simplefilter("ignore")
    model, stream = sentence_transformers.SentenceTransformer(NAME, device="cpu"), requests(REQUESTS, seed=1)
    with kernelwright.record(model) as calls:
        for each in requests(20, seed=0):
            model.encode(each)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["KERNELWRIGHT_CACHE"], started = cache, time.monotonic()
        fast = kernelwright.optimize(model, calls, budget=budget, baselines=("eager",))
        print(f"Optimising took {time.monotonic() - started:.0f} s: {fast.report.method}", *fast.report.notes)
        sides = {"ours": fast, "eager": model, "torch.compile": with_torch_compile(model)}
        sides |= {f"ONNX Runtime, dynamo={dynamo}": with_onnx_runtime(model, dynamo) for dynamo in (False, True)}
        for each in stream:  # which also builds
            expected = model.encode(each)
            for side in sides.values():
                torch.testing.assert_close(side.encode(each), expected, rtol=1e-3, atol=1e-4)
    taken: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(ROUNDS):
        for name in random.sample(list(sides), len(sides)):
            wait_for_idle_threads()
            started = time.perf_counter()
            for each in stream:
                sides[name].encode(each)
            taken[name].append((time.perf_counter() - started) / REQUESTS * 1e3)
    for name, times in taken.items():
        ratio = statistics.median(times) / statistics.median(taken["ours"])
        print(f"{name}: {statistics.median(times):.1f} ms a request ({ratio:.2f}x)")
    print(fast.kernelwright.usage)


if __name__ == "__main__":
    main()
