"""The cut may save an input that forward overwrites, to recompute from it. It gets a copy."""

from torch import fx

from torch_accy import torch_private
from torch_accy.aten.registry import aten
from torch_accy.aten.traced import example_of
from torch_accy.joint.edit import Emitter, calls_to, operand


def save_copies(forward: fx.Graph, backward: fx.Graph, results: int) -> None:
    """Forward gives so many `results`, and then what it saves."""
    end, writes = forward.output_node(), calls_to(forward, aten.copy_.default)
    outputs: list[fx.Node] = list(end.args[0])  # type: ignore[arg-type]
    written = {*map(operand, writes), *torch_private.written_afterwards(forward)}
    # What backward writes to must be the input itself.
    targets = {operand(x).name for x in calls_to(backward, aten.copy_.default)}
    stale = [example_of(x) for x in written if x.name not in targets]

    def copied(node: fx.Node) -> fx.Node:
        if node in written:  # `copy` keeps the strides, which backward was traced with
            return Emitter(min(writes, default=end), node)(aten.copy.default, node, node)
        if node.op == "placeholder":  # another part of the same memory
            return node
        return Emitter(end, node).copy(node, {operand(node): copied(operand(node))})

    for at, node in enumerate(outputs[results:], results):
        if any(torch_private.is_alias(example_of(node), x) for x in stale):
            outputs[at] = copied(node)
    end.args = (tuple(outputs),)
