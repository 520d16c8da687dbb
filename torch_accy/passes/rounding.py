"""For `numerics="eager"`: each op rounds its result to its dtype, fused or not."""

from collections.abc import Sequence

from torch_accy.ir import Builder, Graph, Node, Value, ops
from torch_accy.passes.rewrite import rewrite


def harden_conversions(graph: Graph) -> Graph:
    """Leaves no soft conversion, so that no later pattern looks through a rounding."""

    def rule(g: Builder, node: Node, operands: tuple[Value, ...]) -> Sequence[Value] | None:
        is_soft = node.op == ops.Convert(soft=True)
        return [g.convert(operands[0], node.result.dtype)] if is_soft else None

    return rewrite(graph, rule)
