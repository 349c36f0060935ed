"""Products as tiled kernels of our own."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from kernelwright.compiler import build
from kernelwright.compiler.contractions import packing, prepared, winograd
from kernelwright.compiler.contractions.blocking import Blocking, block
from kernelwright.compiler.contractions.halo import Halo
from kernelwright.compiler.contractions.methods import Method, halo_of, padded_channels, padded_depth
from kernelwright.compiler.contractions.nodes import Attention, Contract, Convolution, Matmul, Plane, Read, Slide
from kernelwright.compiler.contractions.skipping import ON_CPU, ON_GPU, skipping_reads
from kernelwright.compiler.graph import Graph, Node, Reindex, Shape, dim_axes, own_index
from kernelwright.compiler.index import Axis, Digit, Expr, Within, atom_axes, dense_strides, expr, ravel, unravel
from kernelwright.compiler.sizes import usual, varies
from kernelwright.compiler.tiling import Arithmetic, Role, Tiling

MAX_FOLDED_COLUMNS = 256
NAMES = ("packed", "packed_low")


class Nest:
    """The axes of a tiling. A depth that is cut into pieces adds them to the batch, and a sum afterwards."""

    def __init__(self, method: Method, *extents: int) -> None:
        batch, *middle, depth = extents
        self.method, pieces = method, method.pieces
        self.axes = [
            Axis(name, size) for name, size in zip("gmhnpk", (batch * pieces, *middle, depth // pieces), strict=True)
        ]
        outer, self.row, self.plane, self.column, self.phase, inner = map(expr, self.axes)
        self.batch, self.piece = outer % batch, outer // batch
        self.depth = self.piece * (depth // pieces) + inner

    def result(self, shape: Shape, at: Sequence[Expr], *operands: Sequence[Any], **more: Any) -> Node:
        pieces, columns, halo = self.method.pieces, self.axes[3].extent, more.get("halo")
        whole, at = ((pieces, *shape), (self.piece, *at)) if pieces > 1 else (shape, at)
        folds = halo.fits(False, columns) if halo else pieces == 1 and not self.method.is_for_cpu
        folds = (folds or bool(self.method.tile)) and not self.method.in_runs and "kept" not in more
        column_dim = (
            at.index(self.column)
            if folds and not varies(columns) and 1 < columns <= MAX_FOLDED_COLUMNS and self.column in at
            else None
        )
        g, m, h, n, p, k = self.axes
        column_dim = len(shape) - 1 if self.method.pools else column_dim
        tiling = Tiling(
            g, m, h, n, p, k, whole, tuple(at), self.method.arithmetic, column_dim, panel=self.method.panel, **more
        )
        total = Contract(whole, torch.float32, tiling, *map(tuple, operands))
        return build.reshape(build.reduce("sum", total, [0]), shape) if pieces > 1 else total

    def by_windows(self, like: Node, sizes: Sequence[int], *rest: Any, **more: Any) -> Node:
        """A view of a result whose last dimension runs over each block, so that a pool is a reduction along it."""
        sample, channel, *places = own_index(like.shape)
        counts = (length // size for length, size in zip(like.shape[2:], sizes, strict=True))
        total = self.result((*like.shape[:2], *counts, math.prod(sizes)), *rest, **more)
        blocks, within = zip(*((at // size, at % size) for at, size in zip(places, sizes, strict=True)), strict=True)
        return build.reindex(total, like.shape, [sample, channel, *blocks, ravel(within, dense_strides(sizes))])


class Tiler:
    """Operands that several products share are packed once."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.packed: dict[object, tuple[list[Node], Node | None]] = {}
        self.tables: dict[object, list[Read]] = {}

    def pack(
        self, operand: Node, source: Node, dims: Sequence[int], method: Method, order: Sequence[int] | None = None
    ) -> tuple[list[Node], Node | None]:
        """The parts of `operand`, and its unit. `source` has the same values, with one unit along `dims`."""
        arithmetic: Arithmetic = method.arithmetic
        unit = packing.unit_of(source, dims) if method.is_scaled else None
        spread = unit and (unit if source is operand else build.along(unit, 0, len(operand.shape)))
        parts = packing.parts_of(operand, arithmetic, spread)
        self.graph.layouts |= dict.fromkeys(parts, dense_strides(operand.shape, order))
        self.graph.origins |= dict(zip([*parts, *filter(None, [unit])], [*NAMES[: len(parts)], "unit"], strict=False))
        return parts, unit

    def matrix(self, operand: Node, method: Method) -> tuple[list[Node], Node | None]:
        view = _view_of(operand)
        if (view, method.name) not in self.packed:
            depth, steps = operand.shape[2], (self.steps if method.is_for_cpu else self.runs_steps)(operand)
            aligned = padded_depth(depth, method) == depth and all(step in (0, 1) or step % 8 == 0 for step in steps)
            # Tensor cores read 16-bit operands either way round, so those need no transposing.
            narrow = packing.item_size(operand.dtype, method.arithmetic) == 2
            across = narrow and steps[1] == 1 and operand.shape[1] % 16 == 0
            if (method.name == "packed" and min(map(usual, steps[1:])) >= 0) or (
                method.name == "plain" and aligned and (steps[2] == 1 or across)
            ):
                self.packed[view, method.name] = [operand], None
            else:
                wide = packing.padded(operand, 2, padded_depth(1, method))
                self.packed[view, method.name] = self.pack(wide, wide, [2], method, [0, 2, 1] if across else None)
        return self.packed[view, method.name]

    def steps(self, operand: Node) -> list[int]:
        """Its strides if it is a view of a tensor; -1 where they vary."""
        if not isinstance(operand, Reindex):
            return list(self.graph.strides(operand))
        offset = ravel(operand.index, self.graph.strides(operand.source))
        return [-1 if (step := offset.stride(axis)) is None else step for axis in dim_axes(operand.shape)]

    def runs_steps(self, operand: Node) -> list[int]:
        """Likewise, but a dimension that is made of long aligned runs has the step within those."""
        source, index = (
            (operand.source, operand.index) if isinstance(operand, Reindex) else (operand, own_index(operand.shape))
        )
        offset, found = ravel(index, self.graph.strides(source)), self.steps(operand)
        for dim, axis in enumerate(dim_axes(operand.shape)):
            terms = [(atom, factor) for atom, factor in offset.terms if axis in atom_axes(atom)]
            if found[dim] < 0 and all(isinstance(a, Digit) and a.inner == expr(axis) and f > 0 for a, f in terms):
                odd = [(atom, factor) for atom, factor in terms if factor % 8]
                is_run = [(getattr(a, "divisor", 0), (getattr(a, "modulus", 0) or 1) % 32, f) for a, f in odd] == [
                    (1, 0, 1)
                ]
                found[dim] = 1 if is_run else -1 if odd else 8
        return found

    @staticmethod
    def as_it_lies(role: Role, operand: Node, at: Sequence[Expr]) -> Read:
        return _read(role, operand, at)

    def reads(self, role: Role, unit_role: Role, operand: Node, at: Sequence[Expr], method: Method) -> list[Read]:
        parts, unit = self.matrix(operand, method)
        units = [Read(unit_role, unit, (*at[:2], expr(0)))] if unit else []
        return [_read(role, part, at) for part in parts] + units

    def panels(self, weights: Node, at: Sequence[Expr], method: Method, identity: object) -> Read:
        """`weights[..., column, depth]`, from a copy that is made ahead of time."""
        if (key := (identity, method.panel)) not in self.packed:
            self.packed[key] = [prepared.ahead_of_time(self.graph, prepared.in_panels(weights, method.panel))], None
        *outer, column, depth = at
        return Read("right", self.packed[key][0][0], (*outer, column // method.panel, depth, column % method.panel))

    def matmul(self, node: Matmul, method: Method) -> Node:
        order = node.larger_first if method.streams else 1  # only the left is in registers
        left, right = (node.left, node.right)[::order]
        nest = Nest(method, *left.shape[:2], 1, right.shape[1], 1, padded_depth(left.shape[2], method))
        row, column = ((nest.batch, free, nest.depth) for free in (nest.row, nest.column))
        stored = [_read("left", left, row)] if method.streams else self.reads("left", "left_unit", left, row, method)
        if method.panel:
            stored.append(self.panels(right, column, method, _view_of(right)))
        else:
            stored += self.reads("right", "right_unit", right, column, method)
        exact = [Read("exact_left", left, row), Read("exact_right", right, column)] * method.is_scaled
        at = (nest.batch, *(nest.row, nest.column)[::order])
        hidden = [Read("hidden", each, at) for each in node.hidden if method.pieces == 1]
        flat = ravel(at, dense_strides(node.flat_shape))
        return nest.result(node.shape, unravel(flat, node.shape), stored, exact + hidden)

    def attention(self, node: Attention, method: Method) -> Node:
        (batch, rows, keys), columns = node.logits.shape, node.values.shape[1]
        nest, features = Nest(method, batch, rows, 1, columns, 1, keys), Axis("d", node.left.shape[2])
        key, value = (nest.batch, nest.depth, expr(features)), (nest.batch, nest.column, nest.depth)
        stored = [_read("query", node.left, (nest.batch, nest.row, expr(features)))]
        stored += self.reads("keys", "key_unit", node.right, key, method)
        stored += self.reads("right", "right_unit", node.values, value, method)
        if node.shown:
            if (mask := (_view_of(node.shown), nest.batch)) not in self.tables:
                blocks = ON_CPU if method.is_for_cpu else ON_GPU
                self.tables[mask] = skipping_reads(self.graph, node.shown, nest.batch, blocks)
            stored += self.tables[mask]
        inlined = [Read("logit", node.logits, (nest.batch, nest.row, nest.depth))]
        inlined += [Read("hidden", each, (nest.batch, nest.row, expr(0))) for each in node.hidden]
        inlined += [Read("exact_keys", node.right, key), Read("exact_right", node.values, value)] * method.is_scaled
        flat = ravel([nest.batch, nest.row, nest.column], dense_strides((batch, rows, columns)))
        return nest.result(
            node.shape, unravel(flat, node.shape), stored, inlined, features=features, softmax=node.softmax
        )

    def is_channels_last(self, node: Node) -> bool:
        wanted = dense_strides(node.shape, [0, *range(2, len(node.shape)), 1])
        return not isinstance(node, Reindex) and self.graph.strides(node) == wanted

    def image_reads(
        self, node: Convolution, dims: Sequence[Blocking], at: Sequence[Expr], method: Method
    ) -> list[Read]:
        """The input is packed as (batch, *positions, group, channel)."""
        x, rank = node.left, len(dims)
        grouped = build.reshape(x, (x.shape[0], node.groups, node.inputs_per_group, *x.shape[2:]))
        moved = build.permute(grouped, [0, *range(3, 3 + rank), 1, 2])
        channels, before = padded_channels(node, method), [0] * rank
        if method.name == "packed":  # scalar loads have no masks, so the zeros are stored
            before = [max(-each.first, 0) for each in dims]
            ends = [each.source(expr(each.blocks - 1), expr(each.taps - 1)).constant + 1 for each in dims]
            after = [max(end - size, 0) for end, size in zip(ends, x.shape[2:], strict=True)]
            moved = build.pad(moved, [0, *before, 0, 0], [0, *after, 0, 0], 0)
        if method.is_for_cpu and moved.numel == x.numel and not any(before) and self.is_channels_last(x):
            return [Read("left", x, (at[0], at[-2] * channels + at[-1], *at[1:-2]))]
        key = (x, method.name, moved.shape, *before)
        if key not in self.packed:
            self.packed[key] = self.pack(packing.padded(moved, rank + 2, channels), x, range(1, rank + 2), method)
        (part,), unit = self.packed[key]
        shifted = tuple(each + zeros for each, zeros in zip(at, [0, *before, 0, 0], strict=True))
        units = [Read("left_unit", unit, (at[0], *[expr(0)] * (rank + 1)))] if unit else []
        return [Read("left", part, shifted), *units]

    def convolution(self, node: Convolution, method: Method) -> Node:
        if method.name == "sliding":
            return self.depthwise(node, method)
        if method.name == "across":
            return self.across_channels(node, method)
        halo = halo_of(node, method) if method.halo else None
        dims, channels = halo.dims if halo else block(node, method.widening), padded_channels(node, method)
        blocks, sizes, taps = ([getattr(each, name) for each in dims] for name in ("blocks", "size", "taps"))
        phases = sizes[-1] if sizes[-1] in (2, 4, 8, 16) and not method.is_for_cpu else 1
        window = node.pool if method.pools and not halo else ()
        phases = math.prod(window) if window else phases
        depth = halo.depth if halo else math.prod(taps) * channels
        filters = (node.groups, math.prod(sizes) // phases, node.outputs_per_group, phases, depth)
        nest = Nest(method, node.groups, node.shape[0] * math.prod(blocks), *filters[1:])

        def term_at(depth: Expr) -> tuple[list[Expr], Expr, list[Within]]:
            *tap, channel = unravel(depth, [*taps, channels])
            return halo.split(depth) if halo else (tap, channel, [Within(channel, node.inputs_per_group)])

        def place(plane: Expr, phase: Expr) -> Sequence[Expr]:
            if window:
                return winograd.place_in_block(sizes[0], window, plane, phase)
            return unravel(plane * phases + phase, sizes)

        def weight_at(*at: Expr) -> tuple[tuple[Expr, ...], list[Within]]:
            group, plane, column, phase, depth = at
            tap, channel, conditions = term_at(depth)
            within = place(plane, phase)
            spots = [each.weight(*pair) for each, *pair in zip(dims, within, tap, strict=True)]
            first, second = (channel, column) if node.transposed else (column, channel)
            index = (group * (node.right.shape[0] // node.groups) + first, second, *(spot for spot, _ in spots))
            conditions += [Within(rest, 1) for _, rest in spots]
            return index, conditions + [Within(*pair) for pair in zip(index[2:], node.filter_shape, strict=True)]

        index, conditions = weight_at(*own_index(filters))
        laid = build.masked(build.reindex(node.right, filters, index), conditions)
        (weights,), unit = self.pack(laid, laid, [1, 3, 4], method)
        column, zero = (nest.batch, nest.plane, nest.column, nest.phase), expr(0)
        sample, *where = unravel(nest.row, [node.shape[0], *blocks])
        tap, channel, _ = term_at(nest.depth)
        source = [each.source(*pair) for each, *pair in zip(dims, where, tap, strict=True)]
        if halo:
            stored = self.halo_reads(node, halo, nest.batch, method)
        else:
            stored = self.image_reads(node, dims, (sample, *source, nest.batch, channel), method)
        if method.name == "winograd":
            point, within = unravel(nest.depth, [math.prod(taps), channels])
            at = (nest.column // winograd.PANEL, point, within, nest.column % winograd.PANEL)
            points = winograd.transformed_weights(node, sizes[0])
            stored.append(Read("right", prepared.ahead_of_time(self.graph, points) if method.panel else points, at))
        elif method.panel:
            flat, identity = build.reshape(laid, (*filters[:3], depth)), (node.right, node.signature)
            stored.append(self.panels(flat, (*column[:3], nest.depth), method, identity))
        else:
            stored.append(Read("right", weights, (*column, nest.depth)))
        stored += [Read("right_unit", unit, (nest.batch, zero, nest.column, zero, zero))] if unit else []
        index, conditions = weight_at(*column, nest.depth)
        exact = [
            Read("exact_left", node.left, (sample, nest.batch * node.inputs_per_group + channel, *source)),
            Read("exact_right", node.right, index),
        ]
        if not (unit or halo) and all(each.is_full for each in dims):  # else a zero weight could pass a NaN on
            exact, conditions = [], []
        outer, within = (sample, nest.batch * node.outputs_per_group + nest.column), nest.plane * phases + nest.phase
        if method.pools and halo:
            return nest.by_windows(node, sizes, (*outer, *where, within), stored, exact, conditions, halo=halo)
        rests = place(nest.plane, nest.phase)
        positions = [at * size + rest for at, size, rest in zip(where, sizes, rests, strict=True)]
        side = sizes[0] * (method.name == "winograd")
        if window:
            spot = (*outer, *(each // size for each, size in zip(positions, window, strict=True)), nest.phase)
            return nest.by_windows(node, window, spot, stored, exact, conditions, winograd=side, window=window)
        return nest.result(node.shape, (*outer, *positions), stored, exact, conditions, halo=halo, winograd=side)

    def depthwise(self, node: Convolution, method: Method) -> Node:
        """The batch runs over samples and channels, the rows down the image, and the columns along it."""
        spatial = slice(4 - len(node.shape), None)  # a 1-D convolution is one row
        inputs, outputs, taps = ((1, *each[2:])[-2:] for each in (node.left.shape, node.shape, node.right.shape))
        nest = Nest(method, math.prod(node.shape[:2]), outputs[0], 1, outputs[1], 1, math.prod(taps))
        plane = Plane((Axis("y", inputs[0]), Axis("x", inputs[1])), (Slide(), *node.slides)[-2:], taps)
        sample, channel = unravel(nest.batch, node.shape[:2])
        stored = [
            Read(
                "left",
                node.left,
                (sample, channel // node.outputs_per_group, *[expr(axis) for axis in plane.axes][spatial]),
            ),
            Read("right", node.right, (channel, expr(0), *unravel(nest.depth, taps)[spatial])),
        ]
        return nest.result(node.shape, (sample, channel, *[nest.row, nest.column][spatial]), stored, plane=plane)

    def across_channels(self, node: Convolution, method: Method) -> Node:
        spatial, x = slice(4 - len(node.shape), None), node.left
        inputs, outputs, taps = ((1, *each[2:])[-2:] for each in (x.shape, node.shape, node.right.shape))
        nest = Nest(method, node.shape[0], outputs[1], outputs[0], node.groups, 1, math.prod(taps))
        plane = Plane((Axis("y", inputs[0]), Axis("x", inputs[1])), (Slide(), *node.slides)[-2:], taps)
        if (steps := self.steps(x))[1] != 1 or min(map(usual, steps)) < 0:
            x = build.copy(x)
            self.graph.layouts[x] = dense_strides(x.shape, [0, *range(2, len(x.shape)), 1])
        weights = build.permute(build.reshape(node.right, (node.groups, math.prod(taps))), [1, 0])
        if node.fixed:
            weights = prepared.ahead_of_time(self.graph, weights)
        else:
            (weights,), _ = self.pack(build.widen(weights), weights, [], method)
        stored = [
            _read("left", x, (nest.batch, nest.column, *[expr(axis) for axis in plane.axes][spatial])),
            Read("right", weights, (nest.depth, nest.column)),
        ]
        at = (nest.batch, nest.column, *[nest.plane, nest.row][spatial])
        return nest.result(node.shape, at, stored, plane=plane, is_across=True)

    def halo_reads(self, node: Convolution, halo: Halo, group: Expr, method: Method) -> list[Read]:
        x, (sample, channel, *spatial) = node.left, map(expr, halo.input_axes)
        reads = [Read("left", x, (sample, group * node.inputs_per_group + channel, *spatial))]
        if method.is_scaled:
            unit = self.packed.setdefault((x, "unit"), ([], packing.unit_of(x, range(1, len(x.shape)))))[1]
            reads += [
                Read("left_unit", each, (sample, *[expr(0)] * (len(x.shape) - 1))) for each in filter(None, [unit])
            ]
        return reads


def _view_of(node: Node) -> object:
    """Equal for equal views of one tensor."""
    return (node.source, node.shape, node.index) if isinstance(node, Reindex) else node


def _read(role: Role, node: Node, index: Sequence[Expr]) -> Read:
    """Through a view, so that the view itself is never stored."""
    if not isinstance(node, Reindex):
        return Read(role, node, tuple(index))
    mapping = dict(zip(dim_axes(node.shape), index, strict=True))
    return Read(role, node.source, tuple(position.substitute(mapping) for position in node.index))
