"""Compiles generated Triton kernels for GPUs that are not here. Run it without TRITON_INTERPRET.

Reads a JSON list of [section source, [[function name, [argument type, ...]], ...]] and prints each binary's size,
for the targets that the arguments name.
"""

import json
import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from kernelwright.compiler.loader import run_source

TARGETS = {"sm_90": GPUTarget("cuda", 90, 32), "gfx942": GPUTarget("hip", "gfx942", 64)}


def compile_for(launch, types, target):
    pointers = launch.kernel.params[: len(types)]
    types = types + [f"tensordesc<{types[at][1:]}{block}>" for at, *_, block in getattr(launch, "forms", ())]
    signature = dict(zip(launch.kernel.arg_names, types, strict=True))
    aligned = {(each.num,): [["tt.divisibility", 16]] for each in pointers if not each.do_not_specialize}
    options = {**launch.options, "num_warps": min(launch.options["num_warps"], 1024 // target.warp_size)}
    source = ASTSource(launch.kernel, signature, attrs=aligned)
    compiled = triton.compile(source, target=target, options=options)
    if mends := launch.kernel.__globals__["_mended"](compiled):
        compiled = triton.compile(source, target=target, options=options | mends)
    assert "add.s16x2" not in compiled.asm.get("ptx", ""), "ptxas may assemble this wrongly"
    return compiled


if __name__ == "__main__":
    for source, functions in json.load(sys.stdin):
        namespace = run_source(source)
        for name, types in functions:
            print(
                *(len(compile_for(namespace[name], types, target).kernel) for target in map(TARGETS.get, sys.argv[1:]))
            )
