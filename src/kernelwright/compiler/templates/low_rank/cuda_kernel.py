"""The warp-specialised GEMM, whose producer goes on from one pair of operands to the next."""

from dataclasses import dataclass
from typing import ClassVar

from kernelwright.compiler.codegen.base import generates
from kernelwright.compiler.ir.index import Axis
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.values import Load, Value
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.wgmma.cuda_config import BLOCK_K, WgmmaConfig
from kernelwright.compiler.templates.wgmma.cuda_kernel import WgmmaGenerator, WgmmaPrinter
from kernelwright.compiler.templates.wgmma.operands import Operand, WarpSpecialised


@dataclass(frozen=True)
class Summed(WarpSpecialised):
    """Each role has an operand for each product. They lie alike, and the tiling's K is that of the first."""

    most_dots: ClassVar[int] = 1
    depths: tuple[int, ...] = ()


@generates(Summed, "cuda")
class SummedGenerator(WgmmaGenerator):
    def printer(self, kernel: Kernel, config: WgmmaConfig) -> WgmmaPrinter:
        return SummedPrinter(kernel, config, self.target, self.reserved_names())


class SummedPrinter(WgmmaPrinter):
    def __init__(self, kernel: Kernel, config: WgmmaConfig, target: Target, reserved: set[str]) -> None:
        self.depths = kernel.tiling.payload_as(Summed).depths
        names = {f"{role}_map_{at + 1}" for role in "ab" for at in range(len(self.depths))}
        super().__init__(kernel, config, target, reserved | names)
        self.steps = sum(-(-depth // BLOCK_K) for depth in self.depths)

    def operand(self, load: Value, free: Axis) -> Operand:
        assert isinstance(load, Load)
        across, along = (load.offset.stride(axis) or 0 for axis in (free, self.tiling.k))
        assert 1 in (across, along) and across * along % 8 == 0, "a later stage has moved it"
        self.wide.add(load.buffer)
        return Operand(load.buffer, load.offset.constant, 0, across if along == 1 else along, along != 1)

    def produce(self) -> None:
        config, tiling, (dot,) = self.config, self.tiling, self.kernel.dots
        sides = {
            "a": (tiling.rows, "top", 0, config.block_m, 1),
            "b": (tiling.columns, "left", config.block_m, config.columns, config.cluster),
        }
        with self.block("if (threadIdx.x == 0) {", "}"), self.each_tile():
            self.place_tile()
            for at, depth in enumerate(self.depths):
                with self.each("step", -(-depth // BLOCK_K), unrolled=False):
                    self.line(f"const unsigned full = pipeline.acquire(), k = step * {BLOCK_K};")
                    for role, place in sides.items():
                        name, operand = f"{role}_map{f'_{at + 1}' * bool(at)}", self.operand(dot[role][at], place[0])
                        self.fill(name, operand, *place)
                        shape = list(self.maps[name].shape)
                        shape[operand.is_transposed] = depth  # beyond which TMA gives zeros
                        self.maps[name] = self.maps[name]._replace(shape=tuple(shape))
                    self.line("pipeline.advance();")
