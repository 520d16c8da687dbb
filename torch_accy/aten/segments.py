"""Sums rows that share an index by sorting them, with no atomics and no wide copy of the result."""

from __future__ import annotations

import torch

from torch_accy.aten.builder import AtenBuilder
from torch_accy.aten.registry import aten
from torch_accy.ir import elementwise as ew
from torch_accy.ir import ops
from torch_accy.ir.graph import Type, Value
from torch_accy.ir.sizes import Size, dense_strides

_BITS_IN_A_COUNT = 32  # for a symbolic one; that many indices would fill a card


def sum_by_index(g: AtenBuilder, index: Value, x: Value, result: Type, left_out: Size) -> Value:
    """`result[i]` is the sum, in order, of the rows of `x` whose index is `i`; 0 for `left_out`."""
    ordered, order = _sorted(g, index)
    rows = result.shape[0]
    bounds = _count_below(g, ordered, g.iota([rows + 1], 0))
    starts, stops = g.slice(bounds, 0, 0, rows), g.slice(bounds, 0, 1, rows)
    if left_out != -1:
        stops = g.select(g.apply(ew.EQ, g.iota([rows], 0), left_out), starts, stops)
    x = g.gather(x, [g.broadcast(order, x.shape, [0]), g.iota(x.shape, 1)])
    return g.add_node(
        ops.SegmentSum(), (x, starts, stops), [Type(result.dtype, result.shape)]
    ).result


def _sorted(g: AtenBuilder, index: Value) -> tuple[Value, ...]:
    arguments = (ops.Operand(0),), {"stable": True}
    call = ops.Call(aten.sort.stable, "aten.sort", "library", *arguments, paths=((0,), (1,)))
    given = index.node.operands[0] if isinstance(index.node.op, ops.Reshape) else index
    if given.in_memory and given.tensor.strides == dense_strides(given.shape):
        stored = g.view(given, index.shape, [1], 0)
    else:
        stored = g.store(index, [1])
    return g.add_node(call, [stored], [stored.type] * 2).results


def _count_below(g: AtenBuilder, ordered: Value, limits: Value) -> Value:
    """A binary search, one bit of the answer at a time."""
    length, count = ordered.numel, g.constant(0, torch.int64, limits.shape)
    for bit in reversed(range(length.bit_length() if type(length) is int else _BITS_IN_A_COUNT)):
        more = g.add(count, 1 << bit)
        last = g.gather(ordered, [g.sub(g.apply(ew.MINIMUM, more, length), 1)])
        holds = g.all_of(g.apply(ew.LE, more, length), g.apply(ew.LT, last, limits))
        count = g.select(holds, more, count)
    return count
