"""Sees the joint graph, and decides what forward saves and what backward recomputes."""

from __future__ import annotations

from typing import Any

from torch.fx import GraphModule

from torch_accy import torch_private


def partition(joint: GraphModule, inputs: Any, **settings: Any) -> tuple[GraphModule, GraphModule]:
    forward, backward = torch_private.min_cut(joint, inputs, **settings)
    return forward, backward
