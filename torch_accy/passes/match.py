"""Questions about how a value was made."""

from collections.abc import Iterable
from typing import Any

from torch_accy.ir import Node, Op, Value, ops
from torch_accy.ir.dtypes import NARROW_FLOATS

_SOFT = ops.Convert(soft=True)


def number(x: Value) -> Any:
    """The Python number that fills `x`, or None."""
    op = x.node.op
    return op.value if isinstance(op, ops.Constant) and isinstance(op.value, (int, float)) else None


def unrounded(x: Value) -> Value:
    """`x` before a soft narrowing and the soft widening that follows it."""
    while x.node.op == _SOFT and x.dtype not in NARROW_FLOATS:
        (narrow,) = x.node.operands
        if narrow.node.op != _SOFT:
            break
        (x,) = narrow.node.operands
    return x


def operands_of(op: Op, x: Value) -> tuple[Value, ...]:
    """The operands from which `op` made `x`, soft roundings aside. Empty if another op did."""
    node = unrounded(x).node
    return tuple(map(unrounded, node.operands)) if node.op == op else ()


def long_dims(x: Value, without: Iterable[int] = ()) -> tuple[int, ...]:
    """The dimensions whose size is not 1."""
    return tuple(dim for dim, size in enumerate(x.shape) if size != 1 and dim not in without)


def only_moves_unit_dims(x: Value) -> bool:
    """Is `x` a reshape that only adds or removes dimensions of size 1?"""
    if not isinstance(x.node.op, ops.Reshape):
        return False
    before, after = ([size for size in y.shape if size != 1] for y in (x.node.operands[0], x))
    return before == after


def statistic(
    op: ops.Reduce, x: Value, spread: Value, dims: tuple[int, ...] | None = None, result: int = 0
) -> Node | None:
    """The node that applies `op` to `x`, if `spread` gives each row of `x` that result of it."""
    source, dims = before_spreading(spread, long_dims(spread) if dims is None else dims)
    node = source.node
    is_it = node.op == op and source is node.results[result] and unrounded(node.operands[0]) is x
    return node if is_it and dims == long_dims(x, without=op.axes) else None


def before_spreading(x: Value, dims: tuple[int, ...]) -> tuple[Value, tuple[int, ...]]:
    """Looks through broadcasts, dimensions of size 1 and soft roundings.

    `dims` has a label for each long dimension of `x`. Returns the source and its own labels.
    """
    source, labels, rounding = x, dims, False
    while True:
        op = x.node.op
        if isinstance(op, ops.Broadcast):
            label = dict(zip(long_dims(x), dims, strict=True))
            dims = tuple(label[op.dims[dim]] for dim in long_dims(x.node.operands[0]))
        elif op == _SOFT and (rounding or x.dtype not in NARROW_FLOATS):
            rounding = not rounding
        elif not only_moves_unit_dims(x):
            return source, labels
        (x,) = x.node.operands
        if not rounding:
            source, labels = x, dims
