"""The whole of model_new.py: the original model, the kernels, and ModelNew."""

import ast
import builtins
import re
import symtable
from collections import defaultdict
from collections.abc import Mapping, Sequence

from kernelwright.compiler.codegen.base import Backend, Function
from kernelwright.compiler.codegen.layout import wrapped
from kernelwright.compiler.codegen.snippets import global_names, python_helpers
from kernelwright.compiler.emit.forward import Forward
from kernelwright.compiler.emit.guard import guard, state_definition
from kernelwright.compiler.emit.host import Built
from kernelwright.compiler.emit.method import dispatch, method
from kernelwright.compiler.emit.replay import can_replay
from kernelwright.compiler.emit.text import indented
from kernelwright.compiler.frontend.capture.regions import Region
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.program import Program

RUNTIMES = (
    "runtime/guards.py",
    "runtime/allocation.py",
    "runtime/early_flags.py",
    "runtime/repeated.py",
    "../frontend/capture/state_runtime.py",
    *(
        f"runtime/{each}.py"
        for each in ("twins", "dispatch", "replay", "checksum", "prepacked", "second_order", "training", "opaque")
    ),
    "runtime/lazy_logits.py",
    "runtime/chained_results.py",
)
WRITTEN = "written"
"""As the language of a kernel that the rest of the file defines."""
FILE_USAGE = "ModelNew takes the same arguments and the same state_dict as Model."
LIVE_USAGE = "ModelNew(original) takes your module or function, shares its weights and leaves it as it is."
GUARDS = """The kernels run only for the shapes, strides, dtypes, device and settings that they were made for. Unless
they were made with gradients, call it under torch.no_grad(). Any other call runs the original code, and warns
once for each reason. _USAGE has the counts."""

LIVE_MODEL = """class _Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        if isinstance(owner := getattr(function, "__self__", None), torch.nn.Module):
            self.owner = owner

    def forward(self, /, *args, **kwargs):
        return self.function(*args, **kwargs)


class ModelNew(torch.nn.Module):
    def __new__(cls, original):
        original = original if isinstance(original, torch.nn.Module) else _Function(original)
        return _rebound(_overlaid(original, {makers}))"""


def module_source(
    original: str,
    parts: Sequence[tuple[Region, Program]],
    built: Mapping[Kernel, Built],
    backend: Backend,
    replay: bool = False,
) -> str:
    """`original` is source that defines Model, or empty if ModelNew will be handed the module itself.

    With `replay`, each region that `can_replay` runs as a CUDA graph.
    """
    functions = _functions(built)
    sections = [_heading("Kernels") + backend.section(functions)] if functions else []
    taken, forwards = [each.name for each in functions], []
    for at, (region, program) in enumerate(parts):
        suffix = f"_{at + 1}" * (len(parts) > 1)
        forwards.append(Forward(region, program, suffix, taken, replay and can_replay(region, program)))
    forwards = _with_bodies(forwards)
    definitions, forms = ["_USAGE = _Usage()"] if parts else [], defaultdict(list)
    states, state_of = dict[str, str](), dict[Forward, str]()
    for at, forward in enumerate(forwards):
        if forward.region.gradients:
            forward.backward = forwards[at + 1]
            definitions.append(forward.backward.run(built))
        if not forward.region.is_backward:
            state_of[forward] = states.setdefault(state_definition(forward.region.guards), f"_STATE{forward.suffix}")
            ready_check = backend.ready_check(functions, _gpu(forward))
            definitions += [forward.run(built), guard(forward, state_of[forward], ready_check)]
            forms[forward.region.path].append(forward)
    for each in forms.values():
        definitions += dispatch(each, state_of, each[0].suffix)
    methods = {path: method(each[0].suffix) for path, each in forms.items()}
    return _assemble(original, sections, definitions, methods, [name + text for text, name in states.items()])


def steps_source(
    parts: Sequence[tuple[Region, Program]], built: Mapping[Kernel, Built], backend: Backend, head: str, rest: str
) -> str:
    """For a caller of its own, in `rest`: `_STEPS` has each region's state, guard and function."""
    functions, definitions, states, rows = _functions(built), [], dict[str, str](), []
    taken = [each.name for each in functions]
    for at, forward in enumerate(_with_bodies([Forward(*x, f"_{at}", taken) for at, x in enumerate(parts, 1)]), 1):
        state = states.setdefault(state_definition(forward.region.guards), f"_STATE_{at}")
        definitions += [forward.run(built), guard(forward, state, backend.ready_check(functions, _gpu(forward)))]
        rows.append(f"({state}, _operands_{at}, _run_{at})")
    text = wrapped("\n\n\n".join(["aten = torch.ops.aten", *definitions, f"_STEPS = [{', '.join(rows)}]"]))
    helpers = with_helpers("\n\n\n".join(name + each for each, name in states.items()), f"{text}\n{rest}")
    sections = {"Kernels": backend.section(functions), "Guards and helpers": helpers, "Steps": text, "The loop": rest}
    return f'"""{head}\n"""\n\n' + "\n\n\n".join(_heading(title) + each for title, each in sections.items()) + "\n"


def _with_bodies(forwards: Sequence[Forward]) -> list[Forward]:
    """Those that are no loop's body. Each gets the bodies of its own loops."""
    by_graph = {id(each.region.graph): each for each in forwards}
    for each in forwards:
        each.bodies = [by_graph[id(graph)] for graph in each.region.graph.bodies]
    return [each for each in forwards if not each.region.is_body]


def _functions(built: Mapping[Kernel, Built]) -> list[Function]:
    ours = (each.rendered for each in built.values() if each.rendered.language != WRITTEN)
    return list({function.name: function for each in ours for function in each.functions}.values())


def _gpu(forward: Forward) -> str:
    """In a guard, the index of the GPU that the kernels would run on."""
    places = (at for at, node in enumerate(forward.tensors) if forward.region.specs[node].device.type == "cuda")
    return next((f"tensors[{at}].device.index" for at in places), "torch.cuda.current_device()")


def plain_source(original: str, compiled: bool = False) -> str:
    """A result with no kernels of ours: the original as it was, or under torch.compile."""
    lines = [
        "def forward(model, /, *args, **kwargs):",
        "    return _compiled(super().forward.__func__)(model, *args, **kwargs)",
    ]
    definitions = ["_compiled = functools.cache(torch.compile)"] * compiled
    return _assemble(original, [], definitions, {"": indented(lines)} if compiled else {})


def with_helpers(definitions: str, rest: str = "") -> str:
    """`definitions`, below the helpers that they and `rest` use."""
    return "\n\n\n".join(filter(None, [python_helpers(__package__, RUNTIMES, f"{definitions}\n{rest}"), definitions]))


def _heading(title: str) -> str:
    return f"# ---- {title} {'-' * (100 - len(title))}\n\n"


def _assemble(
    original: str, sections: list[str], definitions: list[str], methods: Mapping[str, str], states: Sequence[str] = ()
) -> str:
    text = wrapped("\n\n\n".join([*definitions, *_classes(methods, live=not original)]))
    if "aten" in global_names(text):
        text = f"aten = torch.ops.aten\n\n\n{text}"
    kernels = "\n\n\n".join(sections)

    def ours(extra: str = "") -> str:
        helpers = with_helpers("\n\n\n".join(states), f"{text}\n{extra}\ntorch")
        return "\n\n\n".join(
            filter(None, [kernels, _heading("Guards and helpers") + helpers, _heading("Forward") + text])
        )

    usage = "\n\n".join([FILE_USAGE if original else LIVE_USAGE] + [GUARDS] * bool(sections))
    head = f'"""Written by kernelwright.\n\n{usage}\n"""\n\n'
    if not original:
        return f"{head}{ours()}\n"
    if not _clashes(original, ours()):
        return f"{head}{_heading('The original model')}{original.rstrip()}\n\n\n{ours()}\n"
    quoted = original.replace("\\", "\\\\").replace("'''", "\\'\\'\\'")
    loaded = f"{_heading('The original model')}Model = _load_original('''\\\n{quoted}''')\n\n\n"
    return head + ours("_load_original").replace(_heading("Forward"), loaded + _heading("Forward")) + "\n"


def _classes(methods: Mapping[str, str], live: bool) -> list[str]:
    mixins = {path: f"_Fast{at + 1}" for at, path in enumerate(methods) if path or live}
    classes = [f"class {name}:\n{methods[path]}" for path, name in mixins.items()]
    if live:
        makers = {"": "_with_mixin()"} | {path: f"_with_mixin({name})" for path, name in mixins.items()}
        rows = [f"{path!r}: {maker}," for path, maker in makers.items()]
        return [*classes, LIVE_MODEL.format(makers=f"{{\n{indented(rows, 3)}\n        }}")]
    installs = [f"_install(self, {path!r}, {name})" for path, name in mixins.items()]
    constructor = [
        "_runs_kernels = True",
        "",
        "def __init__(self, *args, **kwargs):",
        "    super().__init__(*args, **kwargs)",
        indented(installs),
    ]
    body = indented(constructor) if installs else methods.get("", "    pass")
    return [*classes, f"class ModelNew(Model):\n{body}"]


def _bindings(source: str) -> dict[str, str]:
    """What each global name is bound to: the thing imported, or a mark of its own."""
    table = symtable.symtable(source, "model_new.py", "exec")
    bound = {
        symbol.get_name(): source for symbol in table.get_symbols() if symbol.is_assigned() or symbol.is_imported()
    }
    for node in ast.walk(ast.parse(source)):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            name = alias.asname or alias.name.partition(".")[0]
            if name in bound and not table.lookup(name).is_assigned():
                module = getattr(node, "module", None)
                bound[name] = f"{module}.{alias.name}" if module else alias.name if alias.asname else name
    return bound


def _clashes(original: str, ours: str) -> bool:
    """Whether the two would change each other's meaning in one namespace."""
    theirs, mine = _bindings(original), _bindings(ours)
    shadowed = set(theirs) & set(vars(builtins)) & set(re.findall(r"\w+", ours))
    return bool(shadowed) or "import *" in original or any(theirs[name] != mine[name] for name in theirs.keys() & mine)
