"""Decides whether one of AOTAutograd's graphs can be replayed as a CUDA graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from torch_accy import torch_private
from torch_accy.aten.host import SYMBOLIC
from torch_accy.aten.traced import all_nodes
from torch_accy.options import Options
from torch_accy.runtime.graphs import Capture

_DECIDING = ("cond", "while_loop", "run_and_save_rng_state", "run_with_rng_state", "with_effects")


def capture_of(
    gm: GraphModule, role: str, names: Sequence[str], device: torch.device, options: Options
) -> Capture:
    if options.check:
        return Capture(role, 0, "the option `check` reads results on the host")
    if device.type != "cuda":
        return Capture(role, 0, f"the tensors are on {device}")
    inputs = gm.graph.find_nodes(op="placeholder")
    if role == "backward":  # what forward saved stays where its own replay read or wrote it
        static = [at for at, node in enumerate(inputs) if not node.name.startswith("tangents")]
    else:
        static = torch_private.static_inputs()
    written = {x for node in gm.graph.nodes for x in _written_by(node)}
    mutated = [at for at, node in enumerate(inputs) if node in written]
    reasons = [
        *filter(None, (_obstacle(node, device) for node in all_nodes(gm))),
        *(
            f"the input {names[at]!r} is mutated and its address may change; "
            "mark it with torch._dynamo.mark_static_address"
            for at in mutated
            if at not in static
        ),
    ]
    if reasons:
        return Capture(role, device.index or 0, f"in the {role} graph, {reasons[0]}")
    symbolic = tuple(at for at, node in enumerate(inputs) if _is_symbolic(node.meta.get("val")))
    outputs: Any = gm.graph.output_node().args[0]
    traces = tuple(getattr(x, "stack_trace", None) for x in outputs)
    return Capture(role, device.index or 0, None, tuple(static), tuple(mutated), symbolic, traces)


def _obstacle(node: Node, device: torch.device) -> str | None:
    """A replay repeats the card's work alone, so the host may neither compute nor decide."""
    for x in torch_private.tree_leaves(node.meta.get("val")):
        if isinstance(x, Tensor) and x.device != device and not x.is_meta:
            return f"{node.name} is on {x.device}, and not on {device}"
    if getattr(node.target, "__name__", "").startswith(_DECIDING):
        return f"{node.name} decides on the host what runs"
    if torch_private.cannot_be_captured(node):
        return f"{node.name} waits for the card, or has a size that depends on data"
    return None


def _written_by(node: Node) -> list[Node]:
    if not isinstance(node.target, torch_private.OpOverload):
        return []
    given = torch_private.bound(node.target, node.args, node.kwargs)
    return torch_private.tree_leaves([value for x, value in given if x.is_write])


def _is_symbolic(example: object) -> bool:
    """A plain int counts too: the traced value of a size that has since become constant."""
    if isinstance(example, Tensor):
        return any(isinstance(n, SYMBOLIC) for n in (*example.shape, *example.stride()))
    return isinstance(example, (*SYMBOLIC, int, float))
