"""What each ATen op means in the accy graph. Importing a family registers its rules."""

from torch_accy.aten import activations, creation, indexing, movement, pointwise, reductions
from torch_accy.aten.registry import Decline, find_rule

__all__ = [
    "Decline",
    "activations",
    "creation",
    "find_rule",
    "indexing",
    "movement",
    "pointwise",
    "reductions",
]
