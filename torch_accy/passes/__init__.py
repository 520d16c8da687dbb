"""Passes from graph to graph. Each takes time linear in the graph's size."""

from torch_accy.ir import Graph
from torch_accy.passes.fold import fold
from torch_accy.passes.rewrite import rewrite
from torch_accy.passes.statistics import pair_statistics


def simplify(graph: Graph) -> Graph:
    """Folds, merges equal nodes, drops dead ones, and pairs reductions that can share a pass."""
    return pair_statistics(rewrite(graph, fold))
