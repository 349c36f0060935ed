"""Sentence embeddings of a padded batch and of a full one: ours, with and without skipping, eager and torch.compile.

python benchmarks/padding.py [--batch 8] [--length 128] [--budget SECONDS] [--device cuda:0 --dtype bfloat16]

The model is all-MiniLM-L6-v2 with mean pooling. Each side is built once, for the batch that --example names, and is
timed on both.
"""

import argparse
import random
import statistics
import sys
import time
import warnings

import torch
import transformers
from torch._inductor import config as inductor

import kernelwright
from kernelwright.compiler.templates.gemm.dead_rows import NOTE
from kernelwright.toolchain.device import exclusive

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class Embedder(torch.nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids, attention_mask):
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask)[0]
        weights = attention_mask.unsqueeze(-1).expand(states.size()).to(states.dtype)
        means = (states * weights).sum(1) / weights.sum(1).clamp(min=1e-9)
        return torch.nn.functional.normalize(means, dim=1)


class OpaqueMask(Embedder):
    """The same mask, through a sum of floats, which the analysis of dead rows does not follow."""

    def forward(self, input_ids, attention_mask):
        return super().forward(input_ids, torch.stack([attention_mask / 2] * 2).sum(0).long())


def batches(options):
    """The padded one has lengths evenly spaced up to the whole, in random order."""
    torch.manual_seed(0)
    ids = torch.randint(1000, 20000, (options.batch, options.length))
    lengths = (torch.randperm(options.batch) + 1) * options.length / options.batch
    masks = {"padded": (torch.arange(options.length) < lengths[:, None]).long(), "full": torch.ones_like(ids)}
    return {name: ((ids * mask).to(options.device), mask.to(options.device)) for name, mask in masks.items()}


def built(options, example):
    encoder = transformers.AutoModel.from_pretrained(MODEL, dtype=getattr(torch, options.dtype)).to(options.device)
    encoder.encoder.layer = encoder.encoder.layer[: options.layers]
    model, sides = Embedder(encoder).eval(), {}
    for name, each in (("Ours", model), ("Ours, no rows skipped", OpaqueMask(encoder).eval())):
        sides[name] = kernelwright.optimize(each, example, budget=options.budget, timing=False, strict=True)
        skips = NOTE in sides[name].report.rewrites
        assert each is model or not skips
        print(f"{name}: {'skips' if skips else 'skips no'} rows", file=sys.stderr)
    sides["Eager"] = model
    sides["`torch.compile`"] = torch.compile(model, mode=None if options.device == "cpu" else "reduce-overhead")
    with torch.no_grad(), inductor.patch(freezing=True):
        sides["`torch.compile`"](*example)
    return sides


def median_ms(sides, batch, options):
    """They take turns, in a new order each round."""
    taken = {name: [] for name in sides}
    for _ in range(options.rounds):
        for name in random.sample(list(sides), len(sides)):
            for is_warm in (False, True, True, True):
                started = time.perf_counter()
                sides[name](*batch)[0, 0].item()
                taken[name] += [time.perf_counter() - started] * is_warm
    return {name: statistics.median(each) * 1e3 for name, each in taken.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--budget", type=float, help="seconds of tuning, if not the default")
    parser.add_argument("--example", choices=["padded", "full"], default="padded")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    inputs = batches(options)
    sides, tolerance = built(options, inputs[options.example]), 1e-4 if options.dtype == "float32" else 2e-2
    rows = [["Batch", "Real tokens", *(f"{name}, ms" for name in sides)], ["---"] * (2 + len(sides))]
    with torch.no_grad(), exclusive(options.device):
        for name, batch in inputs.items():
            for side in sides.values():
                torch.testing.assert_close(side(*batch), sides["Eager"](*batch), rtol=0, atol=tolerance)
            times = [f"{each:.2f}" for each in median_ms(sides, batch, options).values()]
            rows.append([f"{name}, {options.batch} x {options.length}", f"{batch[1].float().mean():.0%}", *times])
    for row in rows:
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
