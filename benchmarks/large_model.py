"""How long until a Llama has verified kernels with `budget=0`, beside torch.compile's first call, and at what memory?

python benchmarks/large_model.py [--size 1b|8b|tiny] [--device cuda:0] [--baselines eager,compile] [--no-timing]

Run it with empty caches (KERNELWRIGHT_CACHE, TRITON_CACHE_DIR, TORCHINDUCTOR_CACHE_DIR), and with the GPU to itself.
With `--compile` it times only torch.compile, so that neither finds the other's builds.
"""

import argparse
import time

import torch
import transformers
from optimize_memory import Peaks

import kernelwright

NAMES = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size".split()  # noqa: SIM905
SIZES = {
    "tiny": (4, 256, 512, 4, 2, 4096),
    "1b": (16, 2048, 8192, 32, 8, 128256),
    "8b": (32, 4096, 14336, 32, 8, 128256),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="1b")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--baselines", default="eager,compile")
    parser.add_argument("--no-timing", dest="timing", action="store_false")
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    config = transformers.LlamaConfig(**dict(zip(NAMES, SIZES[options.size], strict=True)))
    config.tie_word_embeddings = options.size == "1b"
    with torch.device(options.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        inputs = {"input_ids": torch.randint(config.vocab_size, (1, options.tokens)), "use_cache": False}
    weights, peaks, started = sum(each.nbytes for each in model.parameters()), Peaks(options.device), time.monotonic()

    def enter(stage: str) -> None:
        print(f"{time.monotonic() - started:6.1f} s  {stage}", flush=True)
        peaks.enter(stage)

    if options.compile:
        with torch.no_grad():
            torch.compile(model)(**inputs).logits.sum().item()
        enter("torch.compile's first call has returned")
        return
    settings = {"timing": options.timing, "baselines": options.baselines}
    report = kernelwright.optimize(model, inputs, budget=0, progress=enter, **settings).report
    enter(f"Ready: {report.method}. {report.reason}. {' '.join([*report.notes, *report.warnings])}")
    peak, stage = peaks.stop() * 2**20, max(peaks.by_stage, key=lambda each: sum(peaks.by_stage[each]))
    print(f"{weights / 1e9:.2f} GB of weights; peak {peak / 1e9:.2f} GB, at: {stage}")


if __name__ == "__main__":
    main()
