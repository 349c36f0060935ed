"""A BERT-base encoder in bf16 on a GPU, over a stream of requests: ours, eager and torch.compile.

python benchmarks/encoder_stream.py [--budget SECONDS] [--requests 600]

It is recorded on other requests. Each side then serves the stream in turn, waiting for every answer. The first pass
meets each size for the first time; the steady figure is the median of the passes after the third. Last, the result
is timed at a size that was never recorded, beside one that was made for that size. Each row is a line of JSON.
"""

import argparse
import json
import random
import statistics
import time

import torch
from transformers import BertConfig, BertModel

import kernelwright
from kernelwright.toolchain.device import exclusive

PASSES, UNSEEN = 6, [190, 120, 77, 190, 31, 150, 64, 190, 99, 12, 170, 140]


def batch_of(lengths, device):
    mask = torch.arange(max(lengths), device=device) < torch.tensor(lengths, device=device)[:, None]
    return {"input_ids": torch.randint_like(mask, 1, 30000, dtype=torch.long) * mask, "attention_mask": mask.long()}


def requests(count, seed, device):
    """Mostly few sentences, whose lengths are log-normal round 35 tokens."""
    draw = random.Random(seed)
    sizes = (draw.choice([1, 1, 1, 2, 4, 8, 16, 32]) for _ in range(count))
    return [batch_of([min(256, 2 + int(draw.lognormvariate(3.5, 0.7))) for _ in range(n)], device) for n in sizes]


def served(model, stream):
    """The milliseconds of each request."""
    times = []
    for each in stream:
        started = time.perf_counter()
        model(**each).last_hidden_state[0, 0, 0].item()
        times.append(1e3 * (time.perf_counter() - started))
    return times


def compiled(model, mode, warm_up):
    """For any sizes. Its graphs are for each size, as ours are."""
    forward = torch.compile(lambda **batch: model(**batch), dynamic=True, mode=mode)
    served(forward, warm_up)
    return forward


def built(options):
    config = BertConfig(num_hidden_layers=options.layers)
    model, recorded = BertModel(config).to(options.device, torch.bfloat16).eval(), requests(40, 0, options.device)
    with kernelwright.record(model) as calls:
        served(model, recorded)
    settings = {"budget": options.budget, "timing": False, "strict": True}
    sides = {"ours": kernelwright.optimize(model, calls, **settings), "eager": model}
    served(sides["ours"], recorded)
    sides |= {mode: compiled(model, mode, recorded) for mode in options.modes}
    return sides, kernelwright.optimize(model, batch_of(UNSEEN, options.device), **settings)


def rows(sides, fixed, options):
    stream, unseen = requests(options.requests, 1, options.device), [batch_of(UNSEEN, options.device)] * 100
    passes = [{name: served(side, stream) for name, side in sides.items()} for _ in range(PASSES)]
    for name in sides:
        means = [statistics.mean(each[name]) for each in passes]
        longest = max(max(each[name]) for each in passes)
        yield {"side": name, "first_ms": means[0], "steady_ms": statistics.median(means[3:]), "longest_ms": longest}
    yield {"sizes": len({each["input_ids"].shape for each in stream}), "usage": str(sides["ours"].usage)}
    pair = {"dynamic_ms": sides["ours"], "fixed_ms": fixed}
    yield {name: statistics.median(served(each, unseen)) for name, each in pair.items()}


def arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--budget", type=float, default=60)
    parser.add_argument("--requests", type=int, default=600)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--modes", nargs="*", default=["default", "reduce-overhead"], help="of torch.compile")
    parser.add_argument("--device", default="cuda:0")
    return parser.parse_args()


if __name__ == "__main__":
    with torch.no_grad():
        made = built(chosen := arguments())
        with exclusive(chosen.device):
            for row in rows(*made, chosen):
                print(json.dumps(row), flush=True)
