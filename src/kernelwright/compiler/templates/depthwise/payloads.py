"""What a depthwise kernel knows of its filter."""

from dataclasses import dataclass

from kernelwright.compiler.ir.contractions import Slide
from kernelwright.compiler.ir.graph import Shape
from kernelwright.compiler.ir.index import Axis
from kernelwright.compiler.ir.tiling import Payload


@dataclass(frozen=True)
class Plane(Payload):
    """One channel of an image, and a filter that slides over it."""

    roles = ("a", "b")
    axes: tuple[Axis, Axis]
    slides: tuple[Slide, ...]
    filter_shape: Shape


class Nchw(Plane):
    """The batch runs over samples and channels, the rows down the image, and the columns along it."""


class Nhwc(Plane):
    """The columns are the channels, the planes the lines of the image, and the rows run along a line."""
