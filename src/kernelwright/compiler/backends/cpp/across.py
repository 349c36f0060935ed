"""Prints a depthwise convolution of channels that lie side by side: the lanes run across them."""

from kernelwright.compiler.backends.base import Function
from kernelwright.compiler.backends.cpp.products import ProductPrinter
from kernelwright.compiler.index import expr


class AcrossPrinter(ProductPrinter):
    LOCALS = f"{ProductPrinter.LOCALS} x y first_line"

    def function(self, name: str) -> Function:
        tiling, panel, plane = self.tiling, self.panel, self.tiling.plane
        assert plane
        (down, along), (y, x), image, weights = plane.slides, plane.axes, self.operand("left"), self.operand("right")
        steps = (image.offset.stride(y) or 0, image.offset.stride(x) or 0, weights.offset.stride(tiling.depth) or 0)
        sizes = (panel.rows, *plane.filter_shape, along.stride, down.dilation, along.dilation, y.extent, x.extent)
        corner = self.pointer(image, image.offset.substitute({y: expr(0), x: expr(0)}))
        filters = self.pointer(weights, weights.offset.substitute({tiling.depth: expr(0)}))
        first = f"h * {down.stride} - {down.padding}L, block * {along.stride} - {along.padding}L"
        lines = f"long h = first_line; h < minimum(first_line + {panel.height}, {tiling.planes.extent}L); ++h"
        with self.tasks([("first_line", tiling.planes, panel.height)], order="static"):
            self.hoist_columns()
            with (
                self.block(f"for ({lines}) {{", "}"),
                self.block(f"for (long block = 0; block < {tiling.rows.extent}; block += {panel.rows}) {{", "}"),
            ):
                self.line(f"floats sums[{panel.rows}][{panel.width}];")
                with self.each_vector(stops_at_end=True):
                    arguments = f"sums, v, {corner}, {filters}, {first}, {self.tail or 'every_lane'}"
                    self.line(f"slide_across<{', '.join(map(str, (*sizes, *steps)))}>({arguments});")
                self.finish(tiling.rows, "block", f"minimum(block + {panel.rows}, {tiling.rows.extent}L)", "block")
        return self.wrapped(name)
