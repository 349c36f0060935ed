"""Writing a result over an operand that nothing will read again."""

from collections import Counter
from dataclasses import replace

from kernelwright.compiler.ir.index import is_dense
from kernelwright.compiler.ir.kernel import Group, Kernel, Store
from kernelwright.compiler.ir.program import CHEAP_COPY, Library, Program, Step, buffers_in
from kernelwright.compiler.ir.sizes import size_hint
from kernelwright.compiler.ir.values import Buffer, load


def reuse_memory(program: Program, errors_are_caught: bool) -> None:
    """Where a caller can go on after an error, a small input is written only when all checks have passed."""
    inputs, checking = set(program.inputs.values()), program.checking * errors_are_caught
    # An input among the outputs is returned with its new value.
    last = replace(program, outputs=[x for x in buffers_in(program.outputs) if x not in inputs]).last_uses()
    aliasing = [step for step in program.steps if isinstance(step, Library) and step.call.aliases]
    shared = {buffer for step in aliasing for buffer in (*step.reads, *step.writes)}
    updated = {value: target for target, value in program.updates.items() if isinstance(value, Buffer)}
    stores = Counter(store.buffer for kernel in program.kernels for store in kernel.stores)
    for at, step in enumerate(program.steps):
        if not isinstance(step, Kernel) or (step.dot and step.dot.may_need_repair):  # a repair runs the epilogue again
            continue
        if step.payload and not step.payload.may_overwrite:
            continue
        if step.dot_products or isinstance(step, Group):  # these compute some positions twice
            continue
        taken: set[Buffer] = set()
        for store in step.stores:
            if stores[store.buffer] > 1 or store.buffer in program.homes:
                continue
            target = updated.get(store.buffer)
            dying = [buffer for buffer in step.reads if buffer not in inputs]
            if target:
                waits = at in checking or (at < max(checking, default=0) and size_hint(target.nbytes) <= CHEAP_COPY)
                dying = [target] * (target.strides == store.buffer.strides and not waits)
            for home in dying:
                if last.get(home, at) <= at and home not in taken and home not in shared and _fits(step, store, home):
                    taken.add(home)
                    program.homes[store.buffer] = home
                    break
        if taken:
            program.steps[at] = replace(step, overwrites=True)
    _drop_copies_in_place(program)


def _drop_copies_in_place(program: Program) -> None:
    """A scatter starts from a copy of its base. If that lies where the base did, the base serves."""
    bases = {kernel.scatter.over for kernel in program.kernels if kernel.scatter}
    sources: dict[Buffer, Buffer] = {}
    steps: list[Step] = []
    for step in program.steps:
        if isinstance(step, Kernel) and len(step.stores) == 1:
            (store,), home = step.stores, program.homes.get(step.writes[0])
            if store.buffer in bases and not step.scatter and home and store.value is load(home, store.offset):
                sources[store.buffer] = program.homes.pop(store.buffer)
                continue
            if step.scatter and (source := sources.get(step.scatter.over)):
                program.homes[store.buffer] = source
                step = replace(step, stores=(replace(step.scatter, over=source),))
        steps.append(step)
    program.steps = steps


def _fits(kernel: Kernel, store: Store, home: Buffer) -> bool:
    """Whether each element of `home` is read only by the position that overwrites it."""
    if home.strides is None or not is_dense(home.shape, home.strides):
        return False
    if (home.dtype, home.numel) != (store.buffer.dtype, store.buffer.numel):
        return False
    in_last_sweep = kernel.is_inner(store) or not kernel.inner or home not in kernel.reads
    return in_last_sweep and all(load.offset == store.offset for load in kernel.loads if load.buffer is home)
