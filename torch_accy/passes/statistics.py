"""Finds a sum that depends on an earlier statistic of the same row, and makes one node of both.

Such a pair can be computed in one pass over a row that does not fit in registers.
"""

from collections.abc import Sequence
from typing import Literal

from torch_accy.ir import Builder, Graph, Node, Value, ew, ops
from torch_accy.ir.sizes import product
from torch_accy.passes.match import before_spreading, long_dims, number, operands_of, statistic
from torch_accy.passes.rewrite import rewrite

_PAIRED: dict[str, Literal["softmax", "moments"]] = {"max": "softmax", "sum": "moments"}


def pair_statistics(graph: Graph) -> Graph:
    first_of: dict[Node, Node] = {}
    for node in graph.nodes:
        op = node.op
        if isinstance(op, ops.Reduce) and op == ops.Reduce("sum", op.axes):
            (terms,) = node.operands
            if first := _shifted_by_max(terms, op.axes) or _centred_on_mean(terms, op.axes):
                first_of[node] = first
    # A sum that is itself the first of a pair stays that.
    firsts = set(first_of.values())
    pairs: dict[Node, tuple[Value, ...]] = {}

    def rule(g: Builder, node: Node, operands: tuple[Value, ...]) -> Sequence[Value] | None:
        if node in firsts and isinstance(node.op, ops.Reduce):
            pairs[node] = g.reduce_many(ops.Reduce(_PAIRED[node.op.kind], node.op.axes), *operands)
            return pairs[node][:1]
        return pairs[first_of[node]][1:] if node in first_of else None

    return rewrite(graph, rule) if first_of else graph


def _shifted_by_max(terms: Value, axes: tuple[int, ...]) -> Node | None:
    """The max, if `terms` is `exp(x - max(x))`."""
    for shifted in operands_of(ew.EXP, terms):
        if difference := operands_of(ew.SUB, shifted):
            return statistic(ops.Reduce("max", axes), difference[0], difference[1])
    return None


def _centred_on_mean(terms: Value, axes: tuple[int, ...]) -> Node | None:
    """The sum, if `terms` is the square of `x - sum(x) / n`."""
    factors = set(operands_of(ew.MUL, terms))
    if len(factors) != 1 or not (difference := operands_of(ew.SUB, factors.pop())):
        return None
    x, spread = difference
    mean, dims = before_spreading(spread, long_dims(spread))
    count = product(x.shape[axis] for axis in axes)
    if (pair := operands_of(ew.DIV, mean)) and isinstance(pair[1].node.op, ops.Constant):
        is_mean = pair[1].node.op.value == count
    elif (pair := operands_of(ew.MUL, mean)) and type(count) is int and count.bit_count() == 1:
        is_mean = number(pair[1]) == 1 / count
    else:
        return None
    return statistic(ops.Reduce("sum", axes), x, pair[0], dims) if is_mean else None
