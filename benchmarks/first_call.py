"""How long do `load` and the first call take in a new process with empty caches, with and without built kernels?

python benchmarks/first_call.py [--device cpu]

The model is a BERT of MiniLM's size. With built kernels, the process has nothing on its PATH.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import torch
from transformers import BertConfig, BertModel

import kernelwright


def model_and_tokens(device: str) -> tuple[BertModel, torch.Tensor]:
    config = BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)
    return BertModel(config).to(device).eval(), torch.randint(1000, (1, 128), device=device)


@torch.no_grad()
def serve(folder: str, device: str) -> None:
    model, tokens = model_and_tokens(device)
    started = time.perf_counter()
    fast = kernelwright.load(folder, model, strict=True)
    loaded = time.perf_counter()
    fast(tokens).last_hidden_state.cpu()
    print(f"load {loaded - started:.2f} s, first call {time.perf_counter() - loaded:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.serve, options.device)
    fast = kernelwright.optimize(*model_and_tokens(options.device), budget=0, timing=False, strict=True)
    for targets in ([], ["native"]):
        with tempfile.TemporaryDirectory() as folder:
            fast.save(folder, targets=targets)
            emptied = ["KERNELWRIGHT_CACHE", "TRITON_CACHE_DIR", *["PATH"] * len(targets)]
            settings = os.environ | {name: f"{folder}/{name}" for name in emptied}
            print(f"targets={targets}:", end=" ", flush=True)
            command = [sys.executable, __file__, "--device", options.device, "--serve", folder]
            subprocess.run(command, env=settings, check=True)


if __name__ == "__main__":
    main()
