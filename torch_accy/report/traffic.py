"""The bytes that a call of an operator moves.

A launch counts each distinct element that it reads once, and each that it writes once. A gather
or scatter counts one element for each index, up to the tensor's size.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_accy.ir.symbols import leaves
from torch_accy.torch_private import OpOverload, schema_of

# Operators that start no kernel, besides those whose schema says that they are views.
_NO_LAUNCH = frozenset(
    "empty empty_like empty_strided new_empty new_empty_strided _unsafe_view unsafe_split "
    "_reinterpret_tensor _local_scalar_dense".split()
)
# Operator -> position of the argument of which it uses only the shape.
_SHAPE_ONLY = {
    **dict.fromkeys(
        "zeros_like ones_like full_like rand_like randn_like new_zeros new_ones new_full "
        "fill_ zero_ copy_ random_".split(),
        0,
    ),
    "nll_loss_backward": 1,
    "max_pool2d_with_indices_backward": 1,
}
_GATHERS = frozenset({"embedding", "index", "index_select", "gather"})


@dataclass(frozen=True)
class Region:
    """What a tensor covers of a storage. Broadcast dimensions count once."""

    storage: Hashable
    offset: int
    elements: int
    element_bytes: int

    @classmethod
    def of(
        cls,
        storage: Hashable,
        offset: int,
        shape: Sequence[int],
        strides: Sequence[int],
        dtype: torch.dtype,
    ) -> Region:
        count = math.prod(n for n, stride in zip(shape, strides, strict=True) if stride or not n)
        return cls(storage, offset, count, dtype.itemsize)


def distinct_bytes(tree: object) -> Counter[Hashable]:
    """Bytes by storage of the regions in nested lists and dicts. Repeated ones count once."""
    total: Counter[Hashable] = Counter()
    for region in {leaf for leaf in leaves(tree) if isinstance(leaf, Region)}:
        total[region.storage] += region.elements * region.element_bytes
    return total


def call_traffic(
    op: object, args: Sequence[Any], kwargs: Mapping[str, Any], results: object
) -> tuple[Counter[Hashable], Counter[Hashable]]:
    """Bytes read and bytes written, by storage. Tensors are given as `Region`s."""
    if not isinstance(op, OpOverload):
        return distinct_bytes((args, kwargs)), distinct_bytes(results)
    name = op.overloadpacket.__name__ if op.namespace == "aten" else ""
    if op.is_view or op.overloadpacket.__name__ in _NO_LAUNCH or torch.Tag.inplace_view in op.tags:
        return Counter(), Counter()
    schema = schema_of(op).arguments
    given = {**{a.name: value for a, value in zip(schema, args, strict=False)}, **kwargs}
    mutated = [given.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write]
    written = distinct_bytes((results, mutated))
    skipped = _SHAPE_ONLY.get(name)
    read = distinct_bytes(
        [given.get(a.name) for i, a in enumerate(schema) if i != skipped and not a.is_out]
    )
    if not args or not isinstance(first := args[0], Region):
        return read, written
    if name in _GATHERS:
        read[first.storage] = min(read[first.storage], written.total())
    elif name == "nll_loss_forward":
        read[first.storage] = args[1].elements * first.element_bytes
    elif name == "index_copy_":
        read[first.storage] = 0
        written[first.storage] = distinct_bytes(args[3]).total()
    elif name == "convolution_backward" and all(args[-1][:2]):
        # One kernel makes the input's gradient, another the weight's; both read the output's.
        read += distinct_bytes(first)
    return read, written
