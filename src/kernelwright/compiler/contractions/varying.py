"""The methods that are open to a product whose sizes vary."""

from dataclasses import replace

from kernelwright.compiler.contractions.methods import Hardware, Method
from kernelwright.compiler.contractions.nodes import Attention, Matmul, Product
from kernelwright.compiler.contractions.offers import methods_for
from kernelwright.compiler.graph import Node, changed
from kernelwright.compiler.sizes import usual, varies


def offered_for(node: Product, hardware: Hardware) -> dict[str, Method]:
    """Those for the example's sizes, without any that is built round a size."""
    if not varies(*node.shape, *node.left.shape, *node.right.shape):
        return methods_for(node, hardware)

    def in_example(each: Node) -> Node:
        return Node(tuple(map(usual, each.shape)), each.dtype)

    example = changed(node, shape=in_example(node).shape, left=in_example(node.left), right=in_example(node.right))
    offered = methods_for(node if isinstance(node, Attention) else example, hardware)
    if isinstance(node, Matmul) and varies(node.left.shape[2]):
        return {"library": offered["library"]}
    if varies(*node.left.shape[1:]) or not hardware.vectors:
        offered.pop("across", None)
    is_general = (
        (family, method)
        for family, method in offered.items()
        if not (method.halo or method.tile or method.computes or method.name in ("winograd", "sliding"))
    )
    return {family: replace(method, pieces=1) for family, method in is_general}
