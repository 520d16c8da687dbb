"""Shortens attention's walk to the tiles that a mask made of positions may keep.

Each comparison of positions is assumed to hold, and then to fail, and the constants that follow are
carried through the body. If every reduction then gets its identity, that side of the comparison is
skipped. A NaN or an infinity in what is skipped does not spread, as it would in eager.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from torch_accy.ir import ew, ops
from torch_accy.kernel.builder import named
from torch_accy.lowering.body import Below, Body, Check, Instruction
from torch_accy.lowering.index import Axis, Index
from torch_accy.lowering.kinds.frame import Span, Walk
from torch_accy.lowering.kinds.stages import Stage
from torch_accy.lowering.kinds.tile import Tile
from torch_accy.lowering.kinds.walks import Cover

Known = float | None  # False and True are 0 and 1

_IDENTITIES = {"contract": 0, "sum": 0, "attend": -math.inf, "softmax": -math.inf, "max": -math.inf}


def skip_masked(cover: Cover, spans: Mapping[Axis, Span], stage: Stage) -> Cover:
    frame, body = cover.frame, cover.frame.body
    if not frame.domain.products:
        return cover
    reached, whole = stage.reached(body), cover.walk
    for number in reached:
        if isinstance(op := body[number].op, Below):
            for truth, kept in (True, op.index - op.bound), (False, op.index * -1 + (op.bound - 1)):
                if _adds_nothing(body, stage, reached, {number: truth}):
                    cover = _where_not_negative(cover, spans, kept)
    is_online = any(getattr(body[n].op, "kind", "") == "attend" for n in stage.reductions)
    return cover if is_online or cover.walk is whole else _at_least_one_tile(cover, whole)


def _at_least_one_tile(cover: Cover, whole: Walk) -> Cover:
    """The weights of a fully masked row are NaN, not 0, and any one tile shows that."""
    b, walk, extent = cover.frame.b, cover.walk, cover.frame.extents[cover.axis]
    if walk.first is not whole.first:
        last = b.mul(b.apply(ew.TRUNC_DIVIDE, b.sub(whole.stop, 1), extent), extent)
        walk = walk._replace(first=named(b.apply(ew.MINIMUM, walk.first, last), "first"))
    if walk.stop is not whole.stop:
        stop = b.apply(ew.MAXIMUM, walk.stop, b.add(walk.first, 1))
        walk = walk._replace(stop=named(stop, "stop"))
    return replace(cover, walk=walk)


def _where_not_negative(cover: Cover, spans: Mapping[Axis, Span], kept: Index) -> Cover:
    frame, b, walk = cover.frame, cover.frame.b, cover.walk
    row, column, extent = frame.domain.row, cover.axis, frame.extents[cover.axis]
    slope, rise, bounds = kept.terms.get(column), kept.terms.get(row, 0), spans[row].bounds
    if slope not in (1, -1) or type(rise) is not int or not kept.terms.keys() <= {row, column}:
        return cover
    assert bounds is not None
    widest = b.add(bounds[0], (frame.extents[row] - 1) * (rise > 0))  # the row that keeps most
    edge = Index.of(column) - kept if slope == 1 else kept + Index.of(column) + 1
    reach = Tile(frame, {row: Span(widest)}).index(edge)
    if slope == -1:
        stop = b.apply(ew.MINIMUM, walk.stop, reach)
        return replace(cover, walk=walk._replace(stop=named(stop, "stop")))
    first = b.apply(ew.MAXIMUM, reach, walk.first)
    first = b.mul(b.apply(ew.TRUNC_DIVIDE, first, extent), extent)
    return replace(cover, walk=walk._replace(first=named(first, "first")))


def _adds_nothing(body: Body, stage: Stage, reached: list[int], known: dict[int, Known]) -> bool:
    for number in reached:
        if number not in known:
            known[number] = _fold(body[number], [known.get(arg) for arg in body[number].args])
    reductions = (body[number] for number in stage.reductions)
    outputs = (effect for effect in stage.effects if not isinstance(effect, Check))
    return all(
        known[args[0]] == _IDENTITIES.get(getattr(op, "kind", ""), math.nan)
        for op, args, *_ in reductions
    ) and all(output.combine == "sum" and known[output.value] == 0 for output in outputs)


def _fold(instruction: Instruction, args: Sequence[Known]) -> Known:
    """The instruction's value, if its known arguments decide it and the others are finite."""
    op, (x, y, z) = instruction.op, (*args, None, None, None)[:3]
    is_bool, hidden = instruction.dtype == torch.bool, -math.inf
    if isinstance(op, ops.Constant):
        return op.value if isinstance(op.value, int | float) else None
    if isinstance(op, ops.Select):
        return (y if y == z else None) if x is None else y if x else z
    if isinstance(op, ops.Convert) and x is not None:
        keeps = x in (0, 1) or (x == hidden and instruction.dtype.is_floating_point)
        return x != 0 if is_bool else x if keeps else None
    if op in (ew.EQ, ew.NE) and x is not None and y is not None:
        return (x == y) == (op == ew.EQ)
    if op == ew.NOT and is_bool and x is not None:
        return not x
    if op in (ew.AND, ew.OR) and is_bool:
        decides = op == ew.OR
        return decides if decides in (x, y) else x if x == y else None
    if (op == ew.ADD and hidden in (x, y)) or (op == ew.SUB and x == hidden):
        return hidden
    if op in (ew.MUL, ew.DIV) and x == hidden and y is not None and 0 < y < math.inf:
        return hidden
    is_zero = {
        ew.EXP: x == hidden,
        ew.MUL: 0 in (x, y),
        ew.DIV: x == 0,
        ew.NEG: x == 0,
        ew.ADD: x == y == 0,
        ew.SUB: x == y == 0,
    }
    return 0 if isinstance(op, ew.Elementwise) and is_zero.get(op) else None
