"""Whole training steps in bf16: the loss, its gradients, clipping, AdamW and a schedule. A row of JSON for each side.

Every side has PyTorch's fused AdamW, and torch.compile is given a function that returns the loss alone. Each side has a
process of its own, and is timed when all are ready.
`peak_mb` is the most that a step allocates beyond the weights and the optimizer's state.

python benchmarks/training_steps.py [--only llama,lora] [--sides ours,compile] [--budget 60]
"""

import argparse
import sys
import time
import types
from functools import partial
from pathlib import Path

import together

MODELS = Path(__file__).with_name("models") / "training"
CASES = {"llama": ("llama", {}), "lora": ("llama", {"rank": 16}), "bert": ("bert", {}), "resnet": ("resnet", {})}
CASES["lora_fp32"] = CASES["lora"]  # its adapters are float32, as peft leaves them by default
SIDES = ("ours", "reduce-overhead", "compile", "eager")
WARM_STEPS, BLOCK_S = 5, 0.12


def unjudged(step, model, inputs):
    """With default schedules, and without the referee, in a fraction of the time."""
    from kernelwright.compiler import api
    from kernelwright.train_step.step import Routed, Step

    device = inputs[0].device
    with api.with_lazy_logits(True):
        regions = api.capture_forms(model, [api.describe_arguments(tuple(inputs), {})], device, True)
    plan = api.Plan.initial(regions, api.backend_for(str(device), None))
    source = plan.source("", built := plan.render(plan.defaults()))
    plan.warm_cache(source, built)
    return Step(step, [Routed(model, api.run_source(source), True)], True)


def prepared(case: str, side: str, settings: argparse.Namespace):
    """The step, and its inputs."""
    import torch

    import kernelwright
    from kernelwright import tasks

    name, sizes = CASES[case]
    task = tasks.read_task(MODELS / f"{name}.py", sizes)
    task = tasks.resized(task, {k: v for k, v in map(tasks.parse_setting, settings.set) if k in tasks.sizes(task)})
    # The referee is sent a script's classes whole, and torch.compile must be able to import them.
    module = sys.modules["task"] = types.ModuleType("__main__" if side == "ours" else "task")
    exec(task.source, vars(module))
    torch.manual_seed(0)
    model = module.Model().to(settings.device, torch.bfloat16).train()
    inputs = [x.to(settings.device, torch.bfloat16 if x.is_floating_point() else None) for x in module.get_inputs()]
    if side != "ours" and inputs[0].dim() == 4:
        model, inputs[0] = (each.to(memory_format=torch.channels_last) for each in (model, inputs[0]))
    weights = [each for each in model.parameters() if each.requires_grad]
    for each in weights if case == "lora_fp32" else ():
        each.data = each.data.float()
    optimizer = torch.optim.AdamW(weights, 1e-4, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)

    def loss_of(*inputs):
        return getattr(output := model(*inputs), "loss", output)

    if side in ("compile", "reduce-overhead"):
        loss_of = torch.compile(loss_of, mode=None if side == "compile" else side)

    def step(*inputs):
        (loss := loss_of(*inputs)).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        return loss.detach()

    if side == "ours" and settings.unjudged:
        return unjudged(step, model, inputs), inputs
    if side == "ours":
        return kernelwright.optimize(step, inputs, budget=settings.budget, timing=False, timeout=300), inputs
    return step, inputs


def measure(case: str, side: str, settings: argparse.Namespace, ready) -> dict:
    import torch
    from kernel_times import kernel_times

    from kernelwright.toolchain.device import exclusive

    started, is_gpu = time.monotonic(), settings.device != "cpu"
    step, inputs = prepared(case, side, settings)

    losses = [step(*inputs).item()]
    row = {"case": case, "side": side, "ready_s": round(time.monotonic() - started)}
    with exclusive(settings.device):
        if is_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            row["resting_mb"] = torch.cuda.memory_allocated() / 1e6
        losses += [step(*inputs).item() for _ in range(WARM_STEPS)]  # graphs are captured here, so their memory counts
        if is_gpu:
            row["peak_mb"] = torch.cuda.max_memory_allocated() / 1e6 - row["resting_mb"]
            row["reserved_mb"] = torch.cuda.memory_reserved() / 1e6
            torch.cuda.empty_cache()
    ready()
    with exclusive(settings.device):
        call = partial(step, *inputs)
        row |= together.median_ms({"ms": partial(together.seconds_per_call, call, is_gpu=is_gpu)}, BLOCK_S)
        if settings.profile:
            (settings.profile / f"{case}.{side}.txt").write_text(kernel_times(call))
    reports = getattr(step, "reports", ())
    row["results"] = [(each.method, *each.notes) for each in reports]
    return row | {"losses": losses, "usage": repr(getattr(step, "usage", None))}


def options() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=",".join(CASES))
    parser.add_argument("--sides", default=",".join(SIDES))
    parser.add_argument("--budget", type=float, default=60)
    parser.add_argument("--patience", type=float, default=3600, help="Seconds until unfinished sides are dropped.")
    parser.add_argument("--unjudged", action="store_true", help=unjudged.__doc__)
    parser.add_argument("--profile", type=Path, help="A folder for each kernel's time.")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE")
    return parser


if __name__ == "__main__":
    given = options().parse_args()
    jobs = [(case, side, given) for side in given.sides.split(",") for case in given.only.split(",")]
    together.run(measure, jobs, given.patience)
