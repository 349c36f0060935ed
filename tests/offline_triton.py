"""Compiles generated Triton kernels for GPUs that are not here. Run it without TRITON_INTERPRET.

Reads a JSON list of [section source, [[function name, [argument type, ...]], ...], [target, ...]]. For each function
and target it prints the binary's size, or with --memory the bytes of shared memory and the columns of tensor memory.
"""

import json
import sys

import triton
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

from kernelwright.compiler.codegen.loader import run_source

TARGETS = {f"sm_{each}": GPUTarget("cuda", each, 32) for each in (80, 89, 90, 100, 120)}
TARGETS["gfx942"] = GPUTarget("hip", "gfx942", 64)


def described(launch, types, target):
    triton.language.target_info.current_target = lambda: target
    triton.language.target_info.current_target.__triton_builtin__ = True
    pointers = launch.kernel.params[: len(types)]
    types = types + [f"tensordesc<{types[at][1:]}{block}>" for at, *_, block in getattr(launch, "forms", ())]
    signature = dict(zip(launch.kernel.arg_names, types, strict=True))
    aligned = {(each.num,): [["tt.divisibility", 16]] for each in pointers if not each.do_not_specialize}
    options = {**launch.options, "num_warps": min(launch.options["num_warps"], 1024 // target.warp_size)}
    return ASTSource(launch.kernel, signature, attrs=aligned), options


def compile_for(launch, types, target):
    source, options = described(launch, types, target)
    compiled = triton.compile(source, target=target, options=options)
    if mends := launch.kernel.__globals__["_mended"](compiled):
        compiled = triton.compile(source, target=target, options=options | mends)
    assert "add.s16x2" not in compiled.asm.get("ptx", ""), "ptxas may assemble this wrongly"
    return compiled


def memory_for(launch, types, target):
    """Runs Triton only as far as its allocators, which takes a fraction of the time of a whole build."""
    (source, options), backend, context = described(launch, types, target), make_backend(target), ir.context()
    options = backend.parse_options(options)
    ir.load_dialects(context)
    backend.load_dialects(context)
    functions = backend.get_codegen_implementation(options)
    module = source.make_ir(target, options, functions, backend.get_module_map(), context)
    module = backend.make_ttgir(backend.make_ttir(module, {}, options, target.arch), {}, options, target.arch)
    manager = ir.pass_manager(context)
    passes.ttgpuir.add_combine_tensor_select_and_if(manager)
    passes.ttgpuir.add_allocate_warp_groups(manager)
    passes.convert.add_scf_to_cf(manager)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, target.arch, 87)
    nvidia.passes.ttnvgpuir.add_allocate_tensor_memory(manager)
    manager.run(module, "allocate")
    return module.get_int_attr("ttg.shared"), module.get_int_attr("ttg.tensor_memory_size")


if __name__ == "__main__":
    for source, functions, targets in json.load(sys.stdin):
        namespace = run_source(source)
        for name, types in functions:
            for target in map(TARGETS.get, targets):
                job = (namespace[name], types, target)
                print(json.dumps(memory_for(*job) if "--memory" in sys.argv else len(compile_for(*job).kernel)))
