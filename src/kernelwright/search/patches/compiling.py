"""Runs a patch and compiles the task with it. That is a writer's code, so this runs only inside the sandbox."""

import ast
import builtins
import linecache
import symtable
import sys
import traceback
import types
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from kernelwright import tasks
from kernelwright.compiler.api import (
    REGISTRY,
    Library,
    NotCapturable,
    Plan,
    Undecided,
    backend_for,
    build_step,
    calling,
    global_names,
    run_source,
    source_with,
    step_names,
)
from kernelwright.core.compilation import Compilation
from kernelwright.core.errors import KernelwrightError
from kernelwright.core.record import Progress
from kernelwright.core.report import LeftOp
from kernelwright.search.autotune.timer import example, race, trial_sizes
from kernelwright.search.capturing import first_plan
from kernelwright.search.job import Job
from kernelwright.search.patches import planning
from kernelwright.search.patches.planning import BadPatch
from kernelwright.search.patches.request import Request
from kernelwright.search.patches.showing import shown
from kernelwright.search.plan_summary import summary
from kernelwright.search.proposals import kernel_summaries
from kernelwright.toolchain import device

FILE = "patch"
SETTINGS = ("CHOICES", "SCHEDULES", "SHOW")


def compile_patch(request: Request, progress: Progress) -> str:
    """A Compilation, as JSON."""
    try:
        result = _compiled(request, progress)
    except (BadPatch, KernelwrightError) as error:
        result = Compilation(problem=str(error))
    except NotCapturable as reason:
        result = Compilation(problem=f"The rewrite cannot be compiled: {reason}.")
    except Undecided as reason:
        result = Compilation(problem=f"It cannot be compiled for dynamic sizes, since {reason}.")
    except Exception as error:
        result = Compilation(problem=f"The compiler failed with {type(error).__name__}: {str(error)[:1500]}")
    return result.model_dump_json()


def _compiled(request: Request, progress: Progress) -> Compilation:
    task, policy, code, helper = request.task, request.policy, request.code, request.helper
    if policy.device != "cpu":
        torch.cuda.set_device(policy.device)
    torch.backends.cuda.matmul.allow_tf32 = policy.allow_tf32
    backend, loaded = backend_for(policy.device, request.compilers_language), tasks.load(task, policy)
    patch = _run(code, helper, loaded)
    rewrites, written = patch["_REWRITTEN"], patch[REGISTRY]
    progress("Capturing the module")
    if rewrites:
        first, left = planning.rewritten_plan(loaded, rewrites, backend), list[LeftOp]()
    else:
        task, first, left = first_plan(task, policy, backend)
    if not first.regions:
        reasons = "; ".join(each.reason for each in left[:3])
        raise BadPatch(f"Nothing of the module could be captured: {reasons}. Rewrite it so that it can be.")
    planner = planning.Planner(Job(task, policy, Path(), request.budget_s, None), request.tunings, progress)
    plan, schedules, times = planner.tuned(first, bool(rewrites), patch["CHOICES"])
    changed = planning.changed_schedules(plan, schedules, patch["SCHEDULES"] or {})
    schedules, times = schedules | changed, {key: ms for key, ms in times.items() if key not in changed}
    keys = dict(zip(planning.keys_of(plan, written), written.values(), strict=True))
    progress("Writing the kernels")
    built = plan.render(schedules)
    top = source_with(plan, tasks.standalone_source(task), built, keys, plan.is_launch_bound(times))
    _check_names(top, helper, code)
    wanted = [patch["SHOW"]] if isinstance(patch["SHOW"], str) else patch["SHOW"] or ()
    result = Compilation(**dict(summary(plan, schedules, times, keys)))
    kept = {key: each for key, each in built.items() if key not in keys}
    replaced = {step.op for key, step in plan.steps.items() if key in keys and isinstance(step, Library)}
    return result.with_(
        steps=_timed(result, plan, schedules, keys, policy.device, progress) if request.is_timed else result.steps,
        is_changed=bool(rewrites or written or changed or patch["CHOICES"]),
        tunings=planner.found,
        shown=shown(plan, schedules, map(str, request.show or wanted)),
        kernels=kernel_summaries(plan, kept, schedules, times),
        left_to_pytorch=[*left, *(each for each in plan.left_to_pytorch() if each.op not in replaced)],
        rewrites=plan.rewrites(),
        algebraic=plan.is_algebraic,
        source=top,
    )


def _run(code: str, helper: str, loaded: "tasks.LoadedTask") -> dict[str, Any]:
    """It starts with the task's globals and the helper's."""
    names = {"torch": torch, **loaded.namespace, **run_source(helper), **dict.fromkeys(SETTINGS)}
    module = sys.modules[f"_{FILE}"] = types.ModuleType(f"_{FILE}")
    vars(module).update({name: each for name, each in names.items() if name[:2] != "__"}, __file__=f"{FILE}.py")
    linecache.cache[f"{FILE}.py"] = (len(code), None, code.splitlines(keepends=True), f"{FILE}.py")
    try:
        exec(compile(code, f"{FILE}.py", "exec", dont_inherit=True), vars(module))
        return vars(module)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        line = next((f" at line {x.lineno} (`{x.line}`)" for x in frames[::-1] if x.filename == f"{FILE}.py"), "")
        raise BadPatch(f"The patch raised {type(error).__name__}{line}: {str(error)[:3000]}") from None


def _defined(source: str) -> tuple[set[str], set[str]]:
    """The global names that it assigns, and those that it imports."""
    symbols = symtable.symtable(source, f"{FILE}.py", "exec").get_symbols()
    return {x.get_name() for x in symbols if x.is_assigned()}, {x.get_name() for x in symbols if x.is_imported()}


def _check_names(top: str, helper: str, code: str) -> None:
    """The patch ends the file, whose names it must leave alone. The task's own may be out of its reach there."""
    (assigned, imported), (own, own_imports) = _defined(f"{top}\n{helper}"), _defined(code)
    if clash := (own & (assigned | imported | (global_names(top) & vars(builtins).keys()))) | (own_imports & assigned):
        raise BadPatch(f"The file has a `{min(clash)}` already. Give yours another name.")
    kept = ast.Module([each for each in ast.parse(code).body if not _is_rewrite(each)], [])
    missing = global_names(ast.unparse(kept)) - assigned - imported - own - own_imports - vars(builtins).keys()
    if missing and "import *" not in top + code:
        raise BadPatch(f"The patch uses `{min(missing)}`, which it does not define or import.")


def _is_rewrite(node: ast.stmt) -> bool:
    return any(ast.unparse(each).startswith("rewrites(") for each in getattr(node, "decorator_list", ()))


def _timed(
    result: Compilation,
    plan: Plan,
    schedules: Mapping[str, Any],
    written: Mapping[str, Any],
    where: str,
    progress: Progress,
) -> Collection[Any]:
    """Each step alone, with the written function beside the one that it replaces."""
    steps, names = [], step_names(plan)
    for each in result.steps:
        progress(f"Timing {each.name}")
        step = plan.steps[each.key]
        buffers = [*dict.fromkeys(step.reads), *(() if isinstance(step, Library) else step.writes)]
        sizes = trial_sizes(step.symbols)[0]
        try:
            functions = [build_step(step, schedules.get(each.key), plan.backend, where)().run]
            if each.key in written and isinstance(step, Library):
                functions.append(build_step(calling(step, names[each.key]), None, plan.backend, where)().run)
                functions[-1].__globals__[REGISTRY] = {each.name: written[each.key]}
            elif each.key in written:
                functions.append(written[each.key])
            with device.exclusive(where), torch.no_grad():
                arguments = [*(example(x, where, x in step.reads, sizes) for x in buffers), *sizes.values()]
                calls = [lambda function=function, given=arguments: function(*given) for function in functions]
                for call in calls:
                    call()
                times = race(calls, where)
        except Exception:  # random data does not suit every op
            times = []
        steps.append(each.with_(**dict(zip(("time_ms", "written_ms"), times, strict=False))))
    return steps
