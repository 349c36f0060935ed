"""A convolution of an image whose pixels are repeated, as one of the image itself.

Taps that fall on copies of one pixel are added up first. Each phase of the output has a filter of its own, so a
3x3 filter after a doubling takes 4 products for each output in place of 9, and the large image is never made.
"""

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Convolution, Slide
from kernelwright.compiler.ir.graph import Graph, Node, Reindex, own_index
from kernelwright.compiler.ir.index import Within, ravel, unravel
from kernelwright.compiler.ir.rebuild import Rebuilder
from kernelwright.compiler.passes.base import Context, graph_pass

NOTE = "a convolution reads an image before it is upsampled"
LEAST_SIDE, LEAST_CHANNELS = 8, 32


def _before_doubling(node: Node) -> Node | None:
    if not isinstance(node, Convolution) or node.transposed or node.groups > 1 or node.filter_shape != (3, 3):
        return None
    if set(node.slides) != {Slide(1, 1)} or node.shape[2:] != node.a.shape[2:] or not node.dtype.is_floating_point:
        return None
    view, (image, channel, *pixel) = build.uncopied(node.a), own_index(node.a.shape)
    if not isinstance(view, Reindex) or list(view.index) != [image, channel, *(each // 2 for each in pixel)]:
        return None
    small = view.source
    is_doubled = view.shape == (*small.shape[:2], *(2 * each for each in small.shape[2:]))
    return small if is_doubled and min(small.shape[2:]) >= LEAST_SIDE and small.shape[1] >= LEAST_CHANNELS else None


@graph_pass("upsampling", algebraic=True, measured=True, fixed_sizes=True, needs=lambda target: target.mma)
def convolve_before_upsampling(graph: Graph, context: Context) -> Graph:
    return _Phases(graph).run() if any(map(_before_doubling, graph.nodes())) else graph


class _Phases(Rebuilder):
    def replace(self, old: Node, copy: Node) -> Node:
        if not (isinstance(copy, Convolution) and (small := _before_doubling(copy))):
            return copy
        self.note(NOTE)
        (images, columns, *_), sides = copy.shape, [each + 1 for each in small.shape[2:]]
        weight, shape = _summed_taps(copy.b), (images, 4 * columns, *sides)
        phases = Convolution(shape, copy.dtype, small, weight, None, copy.slides, 1, False, has_phases=True)
        image, column, *pixel = own_index(copy.shape)
        phase = ravel([each % 2 for each in pixel], (2, 1))
        at = [image, phase * columns + column, *(each // 2 + each % 2 for each in pixel)]
        total = build.reindex(phases, copy.shape, at)
        return build.copy(build.add(total, build.along(copy.bias, 1, 4)) if copy.bias else total, copy.dtype)


def _summed_taps(weight: Node) -> Node:
    """Along each side, even outputs take taps (0, 1 + 2) of two pixels, and odd ones (0 + 1, 2) of the next two."""
    (columns, channels, *_), terms = weight.shape, []
    column, channel, *taps = own_index(shape := (4 * columns, channels, 2, 2))
    phases = unravel(column // columns, (2, 2))
    for which in range(4):
        extras = divmod(which, 2)
        old = [2 * tap + phase - extra for tap, phase, extra in zip(taps, phases, extras, strict=True)]
        inside = [Within(each, 3) for each in old]
        terms.append(build.masked(build.reindex(weight, shape, [column % columns, channel, *old]), inside))
    return build.copy(build.add(build.add(*terms[:2]), build.add(*terms[2:])), weight.dtype)
